"""The product on one device."""

import math
from typing import Any

import torch
from torch import Tensor

from overlap.arguments import check_bias, check_out_dtype, check_product, check_tensor
from overlap.formats import PLAIN_TYPES
from overlap.matmul import local
from overlap.matmul.operand import Input, canonical
from overlap.options import Scaling
from overlap.plan.matrix import ALIGNMENT, dense
from overlap.quant.cast import checked_scale
from overlap.quant.tensor import Copy, QuantizedTensor


def gemm(
    a: Input,
    b: Input,
    c: Input | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scaling: str | Scaling | None = None,
    *,
    out: Tensor | None = None,
    out_scale: Tensor | float | None = None,
) -> Any:
    """`alpha * a @ b + beta * c + bias`, summed in FP32.

    An FP8 `out_dtype` gives a QuantizedTensor with `.amax`. Its decoding scale is `out_scale`, or
    else comes from that amax.
    """
    product = check_product(a, [b], scaling)
    device, (width,) = product.device, product.widths
    shape = (*product.a.shape[:-1], *product.weights[0].shape[1:])
    rows = math.prod(product.a.shape[:-1])
    for name, number in (("alpha", alpha), ("beta", beta)):
        if not isinstance(number, int | float):
            raise TypeError(f"{name} is a {type(number).__name__}: pass a Python number")
    bias = check_bias(bias, width, device)
    addend = None if c is None else _checked_c(c, shape, device).view(rows, width)
    if addend is None or beta == 0:
        addend, beta = None, 0.0
    if out is not None:
        out_dtype = _check_out(out, shape, out_dtype, device)
    dtype = check_out_dtype(out_dtype, product, fp8=True)
    if out_scale is not None and dtype in PLAIN_TYPES:
        raise ValueError(f"out_scale is for FP8 output, but the result is {dtype}: set out_dtype")
    scale = None if out_scale is None else checked_scale(out_scale, "out_scale", device)

    left = canonical(product.a, False, product.scaling)
    right = canonical(product.weights[0], True, product.scaling)
    if out is not None and _can_write(out, addend, *left, *right, bias):
        target, copy_to = out.view(rows, width), None
    else:
        target, copy_to = torch.empty((rows, width), dtype=dtype, device=device), out
    if bias is not None:
        bias = local.addend(bias, dtype if dtype in PLAIN_TYPES else bias.dtype)
    arguments = (product.recipe, target, left, right, bias, addend, float(alpha), float(beta))
    if dtype in PLAIN_TYPES:
        local.multiply(*arguments)
        return _delivered(target, shape, out, copy_to)
    scale, amax = local.multiply_to_fp8(*arguments, scale)
    data = _delivered(target, shape, out, copy_to)
    return QuantizedTensor.of([Copy(-1, data, scale)], product.source_dtype, amax)


def _checked_c(c: object, shape: tuple[int, ...], device: torch.device) -> Tensor:
    checked = check_tensor("c", c, device)
    sizes = zip(reversed(checked.shape), reversed(shape), strict=False)
    if len(checked.shape) > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"c has shape {tuple(checked.shape)}: it must broadcast to the result's, {shape}"
        )
    plain = checked if isinstance(checked, Tensor) else checked.dequantize(torch.float32)
    return dense(plain.expand(shape))


def _check_out(
    out: object, shape: tuple[int, ...], out_dtype: object, device: torch.device
) -> torch.dtype:
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__}: pass a tensor")
    check_tensor("out", out, device)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has {shape}")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}: drop out_dtype")
    return out.dtype


def _can_write(out: Tensor, c: Tensor | None, *inputs: Tensor | None) -> bool:
    """Whether the GEMM may store straight into `out`. Only c may be the same memory."""
    if not out.is_contiguous() or out.data_ptr() % ALIGNMENT:
        return False
    in_place = c is not None and c.data_ptr() == out.data_ptr() and c.dtype == out.dtype
    storage = out.untyped_storage().data_ptr()
    others = inputs if in_place else (*inputs, c)
    return all(each is None or each.untyped_storage().data_ptr() != storage for each in others)


def _delivered(
    target: Tensor, shape: tuple[int, ...], out: Tensor | None, copy_to: Tensor | None
) -> Tensor:
    if copy_to is not None:
        return copy_to.copy_(target.view(shape))
    if out is not None:
        torch.autograd.graph.increment_version(out)
        return out
    return target if target.shape == shape else target.view(shape)
