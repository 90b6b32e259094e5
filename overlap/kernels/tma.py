"""Tiles of a matrix at any address, through a tensor map that knows only its layout.

The map starts at a fixed anchor and has two more dimensions, whose coordinates spell the distance
from there, modulo 2^64. So one map, encoded when a call is planned, serves every call, every slot
and every peer.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

LOW_BITS, LOW_SHIFT = tl.constexpr(30), tl.constexpr(4)
HIGH_SHIFT = tl.constexpr(LOW_BITS.value + LOW_SHIFT.value)
_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
}


class Tiled(NamedTuple):
    """A row-major layout, and the size of its tiles."""

    dtype: torch.dtype
    rows: int
    cols: int
    pitch: int
    tile: tuple[int, int]

    @property
    def type(self) -> str:
        return f"tensordesc<{_TYPES[self.dtype]}[1, 1, {self.tile[0]}, {self.tile[1]}]>"

    @property
    def sizes(self) -> list[int]:
        """Innermost first."""
        return [self.cols, self.rows, 1 << LOW_BITS.value, 1 << 64 - HIGH_SHIFT.value]

    @property
    def strides(self) -> list[int]:
        return [self.pitch * self.dtype.itemsize, 1 << LOW_SHIFT.value, 1 << HIGH_SHIFT.value]


@triton.jit
def _coordinates(distance: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = distance.to(tl.uint64, bitcast=True)
    return (bits >> HIGH_SHIFT).to(tl.int32), (bits >> LOW_SHIFT).to(tl.int32) & (1 << LOW_BITS) - 1


@triton.jit
def load(
    layout: tl.tensor_descriptor, distance: tl.tensor, row: tl.tensor, col: tl.tensor
) -> tl.tensor:
    """What lies outside the matrix is zero."""
    high, low = _coordinates(distance)
    return layout.load([high, low, row, col]).reshape(layout.block_shape[2], layout.block_shape[3])


@triton.jit
def store(
    layout: tl.tensor_descriptor,
    distance: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    tile: tl.tensor,
) -> None:
    high, low = _coordinates(distance)
    layout.store([high, low, row, col], tile.reshape(1, 1, tile.shape[0], tile.shape[1]))
