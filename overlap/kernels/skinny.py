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
TILES = {True: Tile(64, 256, 4, 3, 2), False: Tile(128, 64, 4, 4, 4)}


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
    vector, row = tl.arange(0, FEW)[:, None], row[None, :]
    # With the few rows on the left the product is too low for wgmma. That is wanted: the older
    # instruction lets Triton fetch FP8 fragments 16 bytes at a time.
    total = tl.zeros((FEW, ROWS), tl.float32)
    if block_scales is not None:
        block_scales += row * scale_row_stride
        block = split * k_per_split // BLOCK + tl.arange(0, DEPTH // BLOCK)[:, None]
        inside = (row < many_rows) & (block * BLOCK < k)
        code = tl.load(block_scales + block * scale_block_stride, inside, 0)
    for offset in range(0, tl.minimum(k_per_split, k - split * k_per_split), DEPTH):
        start = tl.multiple_of(split * k_per_split + offset, DEPTH)
        depth = start + tl.arange(0, DEPTH)
        across, down = depth[None, :], depth[:, None]
        at = row * many_pitch + down if MANY_K_MAJOR else down * many_pitch + row
        tile = widen(tl.load(many + at, (row < many_rows) & (down < k), 0), ENCODING)
        vectors = tl.load(
            few + vector * few_pitch + across, (vector < few_rows) & (across < k), 0.0
        )
        if block_scales is not None:
            blocks = tile.reshape(DEPTH // BLOCK, BLOCK, ROWS).to(tl.float32)
            tile = (blocks * scale_value(code)[:, None, :]).reshape(DEPTH, ROWS)
            # Triton does not pipeline loads this narrow, so fetch one step ahead.
            block += DEPTH // BLOCK
            inside = (row < many_rows) & (block * BLOCK < k)
            code = tl.load(block_scales + block * scale_block_stride, inside, 0)
        if vectors.dtype == tl.bfloat16:
            tile = tile.to(tl.float32).to(tl.bfloat16)
        total = tl.dot(vectors, tile, total)
    out += split * few_rows * many_rows + row * out_many_stride + vector * out_few_stride
    tl.store(out, total * scaled_alpha(scale, None, alpha), (row < many_rows) & (vector < few_rows))
