"""A few 16-bit rows times an FP8 matrix, which is read once and decoded in registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from overlap.kernels.codec import BLOCK, scale_value, widen
from overlap.kernels.combine import scaled_alpha
from overlap.matmul.route import SKINNY_ROWS

FEW = tl.constexpr(SKINNY_ROWS)


class Tile(NamedTuple):
    rows: int
    depth: int
    warps: int
    stages: int
    per_sm: int  # Programs to aim for.


# By whether the FP8 matrix is contiguous along k.
TILES = {True: Tile(32, 256, 2, 4, 4), False: Tile(128, 128, 4, 4, 2)}


@triton.jit
def skinny(
    out: tl.tensor,
    few: tl.tensor,
    many: tl.tensor,
    scale: tl.tensor,
    block_scales: tl.tensor,
    few_rows: tl.tensor,
    many_rows: tl.tensor,
    k: tl.tensor,
    k_per_split: tl.tensor,
    row_tiles: tl.tensor,
    few_pitch: tl.tensor,
    many_pitch: tl.tensor,
    out_few_stride: tl.tensor,
    out_many_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    alpha: tl.tensor,
    MANY_K_MAJOR: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Both operands are rows × k. Each split of k writes its own slab of `out`."""
    split = (tl.program_id(0) // row_tiles.to(tl.int32)).to(tl.int64)
    row = (tl.program_id(0) % row_tiles.to(tl.int32)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, vector = row[:, None], tl.arange(0, FEW)[None, :]
    total = tl.zeros((ROWS, FEW), tl.float32)
    for offset in range(0, tl.minimum(k_per_split, k - split * k_per_split), DEPTH):
        start = tl.multiple_of(split * k_per_split + offset, DEPTH)
        depth = start + tl.arange(0, DEPTH)
        across, down = depth[None, :], depth[:, None]
        at = row * many_pitch + across if MANY_K_MAJOR else across * many_pitch + row
        tile = widen(tl.load(many + at, (row < many_rows) & (across < k), 0), ENCODING)
        vectors = tl.load(few + vector * few_pitch + down, (vector < few_rows) & (down < k), 0.0)
        if block_scales is not None:
            block = start // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]
            scale_at = row * scale_row_stride + block * scale_block_stride
            code = tl.load(block_scales + scale_at, (row < many_rows) & (block * BLOCK < k), 0)
            blocks = tile.reshape(ROWS, DEPTH // BLOCK, BLOCK).to(tl.float32)
            tile = (blocks * scale_value(code)[:, :, None]).reshape(ROWS, DEPTH)
        if vectors.dtype == tl.bfloat16:
            tile = tile.to(tl.float32).to(tl.bfloat16)
        total = tl.dot(tile, vectors, total)
    out += split * few_rows * many_rows + row * out_many_stride + vector * out_few_stride
    inside = (row < many_rows) & (vector < few_rows)
    tl.store(out, total * scaled_alpha(scale, None, alpha), inside)
