"""Quantises in each orientation, with the kernels or with the specification."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from overlap.formats import BLOCK, E8M0
from overlap.hardware import hardware_of
from overlap.layouts import as_rows, ceil_div, dense, readable
from overlap.options import MXFP8, Scaling
from overlap.plan.program import run_local
from overlap.quant import reference
from overlap.quant.tensor import Copy, QuantizedTensor

# Turns this rank's amax into a vector of every rank's.
ShareAmax = Callable[[Tensor], Tensor]


def cast(
    x: Tensor,
    options: Scaling,
    dtype: torch.dtype,
    dims: Sequence[int],
    scale: Tensor | None = None,
    share: ShareAmax | None = None,
) -> QuantizedTensor:
    """`quantize`, with its arguments already checked."""
    matrix = readable(as_rows(x.detach() if x.requires_grad else x))
    if x.dim() == 2 and not matrix.is_contiguous() and matrix.stride(0) == 1:
        return cast(matrix.t(), options, dtype, [-3 - dim for dim in dims], scale, share).t()
    matrix, amax = dense(matrix), None
    if isinstance(options, MXFP8):
        copies = _cast_blocks(matrix, dtype, dims, options.rounding == "ceil")
    elif scale is not None:
        copies = _cast_tensor(matrix, dtype, dims, scale, None)
    else:
        amax = _finite_amax(matrix)
        copies = _cast_tensor(matrix, dtype, dims, None, share(amax) if share else amax)
    if x.dim() != 2:
        _, data, scales, swizzled = copies[0]
        scales = scales.view(*x.shape[:-1], scales.shape[1]) if scales.dim() else scales
        copies = [Copy(-1, data.view(x.shape), scales, swizzled)]
    return QuantizedTensor.of(copies, x.dtype, amax)


def _finite_amax(x: Tensor) -> Tensor:
    if not hardware_of(x.device).casts_fp8:
        return reference.finite_amax(x)
    from overlap.kernels.cast_tensor import plan_amax

    amax = torch.empty((), dtype=torch.float32, device=x.device)
    run_local("amax", (x, amax), plan_amax)
    return amax


def _cast_tensor(
    x: Tensor, dtype: torch.dtype, dims: Sequence[int], scale: Tensor | None, amaxes: Tensor | None
) -> list[Copy]:
    if not hardware_of(x.device).casts_fp8:
        if amaxes is not None:
            scale = reference.scale_for(amaxes.amax(), dtype)
        assert scale is not None
        data = reference.cast_tensor(x, scale, dtype)
        return [Copy(dim, data if dim == -1 else data.t().contiguous().t(), scale) for dim in dims]
    from overlap.kernels.cast_tensor import plan_cast

    if scale is None:
        scale = torch.empty((), dtype=torch.float32, device=x.device)
    strides = {-1: (x.shape[1], 1), -2: (1, x.shape[0])}
    made = {d: torch.empty_strided(x.shape, strides[d], dtype=dtype, device=x.device) for d in dims}
    run_local("cast tensor", (x, scale, amaxes, made.get(-1), made.get(-2)), plan_cast)
    return [Copy(dim, data, scale) for dim, data in made.items()]


def _cast_blocks(x: Tensor, dtype: torch.dtype, dims: Sequence[int], ceil: bool) -> list[Copy]:
    if not hardware_of(x.device).casts_fp8:
        return [_reference_blocks(x, dtype, dim, ceil) for dim in dims]
    from overlap.kernels.cast_blocks import plan_cast

    made = {dim: _empty_blocks(x, dtype, dim) for dim in dims}
    outputs = [part for dim in (-1, -2) for part in (made[dim][1:] if dim in made else [None] * 3)]
    run_local(("cast blocks", ceil), (x, *outputs), lambda builder: plan_cast(builder, ceil))
    return list(made.values())


def _reference_blocks(x: Tensor, dtype: torch.dtype, dim: int, ceil: bool) -> Copy:
    if dim == -1:
        return Copy(dim, *reference.cast_blocks(x, dtype, ceil))
    data, scales = reference.cast_blocks(x.t(), dtype, ceil)
    return Copy(dim, data.t().contiguous(), scales.t().contiguous())


def _empty_blocks(x: Tensor, dtype: torch.dtype, dim: int) -> Copy:
    rows, cols = x.shape
    shape = (rows, ceil_div(cols, BLOCK)) if dim == -1 else (ceil_div(rows, BLOCK), cols)
    return Copy(
        dim,
        torch.empty_like(x, dtype=dtype),
        torch.empty(shape, dtype=E8M0, device=x.device),
        torch.empty(reference.swizzled_count(rows, cols), dtype=E8M0, device=x.device),
    )
