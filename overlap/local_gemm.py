"""Checks and runs one product on one device, with no regard to autograd."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from overlap.arguments import check_bias, check_out_dtype, check_product, check_tensor
from overlap.formats import PLAIN_TYPES
from overlap.layouts import ALIGNMENT, dense
from overlap.matmul import local
from overlap.matmul.operand import Input, canonical
from overlap.quant.quantize import checked_scale
from overlap.request import Operands, Request


class Gemm:
    """Making one checks the arguments."""

    def __init__(self, request: Request, operands: Operands, out: Tensor | None = None) -> None:
        self.product = product = check_product(operands.a, operands.weights, request.scaling)
        device, self.shape = product.device, _result_shape(operands)
        for name, number in (("alpha", request.alpha), ("beta", request.beta)):
            if not isinstance(number, int | float):
                raise TypeError(f"{name} is a {type(number).__name__}: pass a Python number")
        self._alpha, self._beta, self._out = float(request.alpha), float(request.beta), out
        self._bias = check_bias(operands.biases[0], product.widths[0], device)
        self._c = None if operands.c is None else _checked_c(operands.c, self.shape, device)
        wanted = request.out_dtype if out is None else check_out(out, request.out_dtype, operands)
        self.dtype = check_out_dtype(wanted, product, fp8=True)
        self._scale = None
        if operands.out_scale is not None:
            if self.dtype in PLAIN_TYPES:
                raise ValueError(
                    f"out_scale is for FP8 output, but the result is {self.dtype}: set out_dtype"
                )
            self._scale = checked_scale(operands.out_scale, "out_scale", device)

    def run(self) -> list[Tensor]:
        """The result. FP8 output is followed by its scale and amax."""
        product, shape, dtype, out = self.product, self.shape, self.dtype, self._out
        rows, (width,), bias = math.prod(product.a.shape[:-1]), product.widths, self._bias
        addend, beta = None, 0.0
        if self._c is not None and self._beta != 0:
            plain = self._c if isinstance(self._c, Tensor) else self._c.dequantize(torch.float32)
            addend, beta = dense(plain.expand(shape)).view(rows, width), self._beta

        left = canonical(product.a, False, product.scaling)
        right = canonical(product.weights[0], True, product.scaling)
        if out is not None and _can_write(out, addend, *left, *right, bias):
            target, copy_to = out.view(rows, width), None
        else:
            target, copy_to = torch.empty((rows, width), dtype=dtype, device=product.device), out
        if bias is not None:
            bias = local.addend(bias, dtype if dtype in PLAIN_TYPES else bias.dtype)
        arguments = (product.recipe, target, left, right, bias, addend, self._alpha, beta)
        if dtype in PLAIN_TYPES:
            local.multiply(*arguments)
            return [_delivered(target, shape, out, copy_to)]
        scale, amax = local.multiply_to_fp8(*arguments, self._scale)
        return [_delivered(target, shape, out, copy_to), scale, amax]


def _result_shape(operands: Operands) -> tuple[int, ...]:
    return (*operands.a.shape[:-1], *operands.weights[0].shape[1:])


def _checked_c(c: object, shape: tuple[int, ...], device: torch.device) -> Input:
    checked = check_tensor("c", c, device)
    sizes = zip(reversed(checked.shape), reversed(shape), strict=False)
    if len(checked.shape) > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"c has shape {tuple(checked.shape)}: it must broadcast to the result's, {shape}"
        )
    return checked


def check_out(out: object, out_dtype: object, operands: Operands) -> torch.dtype:
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__}: pass a tensor")
    check_tensor("out", out, operands.a.device)
    if out.shape != (shape := _result_shape(operands)):
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has {shape}")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}: drop out_dtype")
    return out.dtype


def _can_write(out: Tensor, c: Tensor | None, *inputs: Tensor | None) -> bool:
    """Whether the GEMM may store straight into `out`. Only c may be the same memory."""
    if not out.is_contiguous() or out.data_ptr() % ALIGNMENT:
        return False
    in_place = c is not None and c.data_ptr() == out.data_ptr() and c.dtype == out.dtype
    return not shares_storage(out, inputs if in_place else (*inputs, c))


def shares_storage(out: Tensor, others: Iterable[Tensor | None]) -> bool:
    storage = out.untyped_storage().data_ptr()
    return any(each is not None and each.untyped_storage().data_ptr() == storage for each in others)


def _delivered(
    target: Tensor, shape: tuple[int, ...], out: Tensor | None, copy_to: Tensor | None
) -> Tensor:
    if copy_to is not None:
        return copy_to.copy_(target.view(shape))
    if out is not None:
        torch.autograd.graph.increment_version(out)
        return out
    return target if target.shape == shape else target.view(shape)
