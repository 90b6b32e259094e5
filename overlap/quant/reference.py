"""Quantisation in plain PyTorch: the specification of the kernels, and the CPU path.

Functions on blocks take matrices whose blocks run along each row.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from overlap.formats import BLOCK, E8M0, LARGEST, LARGEST_EXPONENT, SCALE_TILE
from overlap.layouts import ceil_div, round_up

NAN_CODE = 255
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def encode(scaled: Tensor, valid: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates, except that what is not `valid` becomes NaN."""
    return torch.where(valid, scaled.clamp(-LARGEST[dtype], LARGEST[dtype]), torch.nan).to(dtype)


def _power_of_two(code: Tensor) -> Tensor:
    """2^(code - 127), for codes 1 to 254."""
    return (code.int() << 23).view(torch.float32)


def finite_amax(x: Tensor) -> Tensor:
    magnitudes = x.abs().nan_to_num(0.0, 0.0)
    return (magnitudes.amax() if x.numel() else magnitudes.sum()).float()


def scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    # On a GPU, torch would replace division by a Python number with a multiplication.
    scale = (amax / torch.full_like(amax, LARGEST[dtype])).clamp_min(SMALLEST_SCALE)
    return torch.where(amax == 0, 1.0, scale)


def cast_tensor(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    scaled = x.float() * scale.reciprocal()
    return encode(scaled, x.isfinite() & ~scaled.isnan(), dtype)


def cast_blocks(x: Tensor, dtype: torch.dtype, round_up_scales: bool) -> tuple[Tensor, Tensor]:
    """The elements and their E8M0 scales. A block with a NaN or an infinity becomes all NaN."""
    rows, cols = x.shape
    count = ceil_div(cols, BLOCK)
    blocks = pad(x.float(), (0, count * BLOCK - cols)).reshape(rows, count, BLOCK)
    amax_bits = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(2, keepdim=True)
    finite = amax_bits < 0x7F800000
    code = (amax_bits >> 23) - LARGEST_EXPONENT[dtype]
    if round_up_scales:
        code += (amax_bits & 0x7FFFFF) > 0x600000  # Both formats end at 1.75 × 2^n.
    code = code.clamp_min(0)
    data = encode(blocks * _power_of_two(254 - code), finite, dtype)
    codes = torch.where(finite, code, NAN_CODE).to(torch.uint8).view(rows, count)
    return data.view(rows, count * BLOCK)[:, :cols].contiguous(), codes.view(E8M0)


def _per_element(per_block: Tensor, cols: int) -> Tensor:
    return per_block.repeat_interleave(BLOCK, dim=1)[:, :cols]


def decode_blocks(data: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return data.to(dtype) * _per_element(scales.to(dtype), data.shape[1])


def row_scales(scales: Tensor) -> Tensor:
    """Each row's largest block scale, as an FP32 column."""
    return scales.view(torch.uint8).amax(1, keepdim=True).view(E8M0).float()


def rebase(data: Tensor, scales: Tensor, new_scales: Tensor) -> Tensor:
    """The elements rounded again for `new_scales`, one per row."""
    gap = ((new_scales.view(torch.int32) >> 23) & 0xFF) - scales.view(torch.uint8)
    factors = _power_of_two((127 - gap).clamp_min(1))
    scaled = data.float() * _per_element(factors, data.shape[1])
    return encode(scaled, scaled.isfinite(), data.dtype)


def swizzled_count(rows: int, cols: int) -> int:
    """The number of swizzled scales for a matrix of elements."""
    return round_up(rows, SCALE_TILE) * round_up(cols, SCALE_TILE) // BLOCK


def swizzle(scales: Tensor) -> Tensor:
    """The flat, zero-padded layout that block-scaled tensor cores read."""
    rows, count = scales.shape
    row_tiles, column_tiles = ceil_div(rows, SCALE_TILE), ceil_div(count, 4)
    padded = scales.new_zeros(row_tiles * SCALE_TILE, column_tiles * 4, dtype=torch.uint8)
    padded[:rows, :count] = scales.view(torch.uint8)
    tiles = padded.view(row_tiles, 4, 32, column_tiles, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(-1).view(E8M0)
