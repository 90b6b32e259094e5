"""Operands in canonical form: both sides of a product are rows × k, so the product is a @ b.T."""

from typing import NamedTuple

import torch
from torch import Tensor

from overlap.formats import E8M0, Format
from overlap.layouts import as_rows, dense, readable
from overlap.options import Scaling
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder
from overlap.quant.cast import ShareAmax, cast
from overlap.quant.tensor import Copy, QuantizedTensor

Input = Tensor | QuantizedTensor


class Operand[Part: (Tensor, Matrix)](NamedTuple):
    values: Part
    scales: Part | None = None  # One FP32 number, or E8M0 in rows × blocks.
    swizzled: Part | None = None


def next_operand(builder: Builder) -> Operand[Matrix]:
    return Operand(builder.matrix(), builder.optional(), builder.optional())


def block_scales[Part: (Tensor, Matrix)](operand: Operand[Part]) -> Part | None:
    scales = operand.scales
    return scales if scales is not None and scales.dtype == E8M0 else None


def tensor_scale[Part: (Tensor, Matrix)](operand: Operand[Part]) -> Part | None:
    scales = operand.scales
    return scales if scales is not None and scales.dtype != E8M0 else None


def take_rows(operand: Operand[Matrix], *rows: int) -> Operand[Matrix]:
    """As Matrix.take_rows."""
    blocks = block_scales(operand)
    scales = blocks.take_rows(*rows) if blocks else operand.scales
    return Operand(operand.values.take_rows(*rows), scales)


def made_dense(operand: Operand[Tensor]) -> Operand[Tensor]:
    """The form in which an operand crosses the link."""
    values, scales, swizzled = operand
    return Operand(dense(values), None if scales is None else dense(scales), swizzled)


def format_of(operand: Input, scaling: Scaling | None) -> Format:
    """The format that `canonical` gives."""
    if isinstance(operand, Tensor):
        return Format(scaling.dtype, scaling.name) if scaling else Format(operand.dtype)
    return Format(torch.float32) if operand.has_row_scales else operand.format


def canonical(
    operand: Input, is_b: bool, scaling: Scaling | None, share: ShareAmax | None = None
) -> Operand[Tensor]:
    """Quantises a plain operand if `scaling` says so, and picks the copy that runs along k.

    Per-tensor FP8 thus swaps in its transposed copy, which flips the transpose that the GEMM sees.
    MXFP8's copies differ in their blocks and not in their layout, so there the transpose stays.
    """
    if is_b:
        operand = operand.t()
    if isinstance(operand, Tensor):
        if scaling is None:
            return Operand(readable(as_rows(operand)))
        operand = cast(operand, scaling, scaling.dtype, (-1,), share=share)
    elif operand.has_row_scales:
        return Operand(readable(as_rows(operand.dequantize(torch.float32))))
    _, data, scales, swizzled = min(operand.copies, key=lambda copy: copy.dim != -1)
    scales = readable(as_rows(scales)) if scales.dim() else dense(scales)
    return Operand(readable(as_rows(data)), scales, swizzled)


def public(operand: Operand[Tensor], leading: tuple[int, ...], source: torch.dtype) -> Input:
    """The way back from `canonical` for a dense left operand."""
    values = operand.values.view(*leading, operand.values.shape[1])
    if (scales := operand.scales) is None:
        return values
    if scales.dim():
        scales = scales.view(*leading, scales.shape[1])
    return QuantizedTensor.of([Copy(-1, values, scales)], source)
