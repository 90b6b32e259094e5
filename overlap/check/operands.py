"""Seeded operands, which any rank can make for any other."""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from overlap.formats import BLOCK, Format
from overlap.matmul.operand import Input
from overlap.options import Scaling
from overlap.quant.quantize import quantize


def draw(
    seed: object, shape: Sequence[int], integers: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Integers are sparse enough that sums along the last dimension stay exact in BF16."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(repr(seed).encode()))
    normal = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
    if integers:
        threshold = 0.7 if shape[-1] <= 256 else 1.5
        return (normal.sign() * (normal.abs() > threshold)).to(dtype)
    # Neighbouring blocks differ in size, so that a scale in the wrong place shows.
    blocks = torch.arange(shape[-1], device=device) // BLOCK
    return normal.mul((1 + blocks % 3) / 2 / max(1, shape[-1]) ** 0.25).to(dtype)


def laid_out(values: Tensor, layout: str) -> Tensor:
    """The same values with k, the last dimension, contiguous ("k"), outermost, or "sliced"."""
    if layout == "sliced":
        wide = values.new_full((*values.shape[:-1], values.shape[-1] + 11), math.nan)
        start = 3 * (values.shape[0] % 2)
        return wide[..., start : start + values.shape[-1]].copy_(values)
    return values if layout == "k" else values.movedim(-1, 0).contiguous().movedim(0, -1)


def in_format(values: Tensor, wanted: Format, scale: float | None = None) -> Input:
    """Quantised along the last dimension, and laid out as `values` is."""
    if wanted.scaling is None:
        return values
    if wanted.scaling == "mxfp8":
        return quantize(values, "mxfp8", wanted.dtype)
    transposed = values.dim() == 2 and values.stride(1) != 1
    return quantize(values, "fp8", wanted.dtype, -2 if transposed else -1, scale)


def effective(operand: Input, scaling: Scaling | None) -> Tensor:
    """In float64, the values that a product should use."""
    if isinstance(operand, Tensor):
        if scaling is None:
            return operand.double()
        operand = quantize(operand, scaling)
    return operand.dequantize(torch.float64)


def storage_of(operand: Input | None) -> list[Tensor]:
    if operand is None or isinstance(operand, Tensor):
        return [] if operand is None else [operand]
    return [part for copy in operand.copies for part in copy[1:] if part is not None]
