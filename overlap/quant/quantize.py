"""`quantize`: its checks, and its form as a torch operator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from overlap.formats import BLOCK, E8M0, PLAIN_TYPES, check_fp8
from overlap.layouts import ceil_div
from overlap.options import MXFP8, Scaling, from_text, scaling_options, to_text
from overlap.quant import reference
from overlap.quant.cast import cast
from overlap.quant.tensor import Copy, QuantizedTensor, orientation
from overlap.tracing import is_traced


def quantize(
    x: Tensor,
    scaling: str | Scaling,
    dtype: torch.dtype | None = None,
    dim: int | Sequence[int] = -1,
    scale: Tensor | float | None = None,
) -> QuantizedTensor:
    """`x` as "fp8" (one scale) or "mxfp8" (one per 32 elements), in E4M3 unless `dtype` says.

    `dim` is the dimension that a product will sum over; a pair makes both orientations of a matrix
    from one read. `scale` gives the per-tensor decoding multiplier in place of amax / max.
    """
    options = scaling_options(scaling)
    if not isinstance(x, Tensor) or x.dtype not in PLAIN_TYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x is {found}: pass a bfloat16, float16 or float32 tensor")
    if dtype is not None:
        check_fp8(dtype)
    dims = [
        orientation(each, x.dim()) for each in (dim if isinstance(dim, (list, tuple)) else (dim,))
    ]
    if not dims or len(set(dims)) < len(dims):
        raise ValueError(f"dim={dim!r}: name one dimension, or both of a matrix")
    if scale is not None:
        if isinstance(options, MXFP8):
            raise ValueError('scale= is for "fp8": MXFP8 derives a scale for each block')
        scale = checked_scale(scale, "scale", x.device)
    dtype = options.dtype if dtype is None else dtype
    if not is_traced([x]):
        return cast(x, options, dtype, dims, scale)
    parts = torch.ops.overlap.quantize(x.detach(), to_text(options), dtype, dims, scale)
    copies = [Copy(dim, parts[2 * index], parts[2 * index + 1]) for index, dim in enumerate(dims)]
    return QuantizedTensor.of(copies, x.dtype, parts[-1] if len(parts) % 2 else None)


def checked_scale(scale: object, name: str, device: torch.device) -> Tensor:
    """A copy, so that the caller may go on to update the original."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1 or not scale.is_floating_point():
            raise ValueError(
                f"{name} is {scale.dtype} of shape {tuple(scale.shape)}: pass one float"
            )
        return scale.detach().reshape(()).to(device, torch.float32, copy=True)
    if not isinstance(scale, (int, float)):
        raise TypeError(f"{name} is {scale!r}: pass a number or a tensor of one element")
    if not reference.SMALLEST_SCALE <= scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} is {scale}: it must be positive, and finite in float32")
    return torch.full((), scale, dtype=torch.float32, device=device)


def _is_column_major(x: Tensor) -> bool:
    return x.dim() == 2 and not x.is_contiguous() and x.t().is_contiguous()


@torch.library.custom_op("overlap::quantize", mutates_args=())
def _quantize(
    x: Tensor, scaling: str, dtype: torch.dtype, dims: list[int], scale: Tensor | None
) -> list[Tensor]:
    """Data and scales for each of `dims`, and then any amax."""
    made = cast(
        x if _is_column_major(x) else x.contiguous(), from_text(scaling), dtype, dims, scale
    )
    # An operator's results may not share memory, as the copies' per-tensor scale does.
    parts = [part for copy in made.copies for part in (copy.data, copy.scales.clone())]
    return parts if made.amax is None else [*parts, made.amax]


@_quantize.register_fake
def _empty_parts(
    x: Tensor, scaling: str, dtype: torch.dtype, dims: list[int], scale: Tensor | None
) -> list[Tensor]:
    if _is_column_major(x):
        turned = _empty_parts(x.t(), scaling, dtype, [-3 - dim for dim in dims], scale)
        return [part.t() for part in turned]
    per_tensor, parts = not isinstance(from_text(scaling), MXFP8), []
    for dim in dims:
        if per_tensor and dim == -2:
            parts.append(x.new_empty(x.shape[::-1], dtype=dtype).t())
        else:
            parts.append(x.new_empty(x.shape, dtype=dtype))
        blocks = list(x.shape)
        blocks[dim] = ceil_div(blocks[dim], BLOCK)
        parts.append(
            x.new_empty(() if per_tensor else blocks, dtype=torch.float32 if per_tensor else E8M0)
        )
    return [*parts, x.new_empty((), dtype=torch.float32)] if per_tensor and scale is None else parts
