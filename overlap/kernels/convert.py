"""Brings operands into the type, layout and scale form that a GEMM needs."""

import triton
import triton.language as tl

from overlap.kernels.codec import (
    BLOCK,
    infinity_to_nan,
    narrow,
    scale_value,
    swizzled_offset,
    widen,
)

# Rows, columns and warps, by whether the source and the result are row-major.
TILES = {
    (True, True): (4, 256, 2),
    (False, False): (128, 32, 4),
    (False, True): (128, 64, 4),
    (True, False): (64, 128, 4),
}
SCALE_ROWS = tl.constexpr(32)
SCALE_BLOCKS = tl.constexpr(128)


@triton.jit
def _tile(
    matrix: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    pitch: tl.tensor,
    ROW_MAJOR: tl.constexpr,
) -> tl.tensor:
    return matrix + (row * pitch + col if ROW_MAJOR else col * pitch + row)


@triton.jit
def convert(
    out: tl.tensor,
    source: tl.tensor,
    scales: tl.tensor,
    new_scales: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_tiles: tl.tensor,
    col_tiles: tl.tensor,
    out_pitch: tl.tensor,
    out_batch_stride: tl.tensor,
    source_pitch: tl.tensor,
    source_batch_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    OUT_ROW_MAJOR: tl.constexpr,
    SOURCE_ROW_MAJOR: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Copies; with ENCODING decodes, times the block `scales`; with `new_scales` re-bases."""
    program, across, down = tl.program_id(0), col_tiles.to(tl.int32), row_tiles.to(tl.int32)
    tile_col = (program % across).to(tl.int64)
    tile_row = (program // across % down).to(tl.int64)
    batch = (program // across // down).to(tl.int64)
    row = tile_row * ROWS + tl.arange(0, ROWS)[:, None]
    col = tile_col * COLS + tl.arange(0, COLS)[None, :]
    inside = (row < rows) & (col < cols)
    source += batch * source_batch_stride
    tile = tl.load(_tile(source, row, col, source_pitch, SOURCE_ROW_MAJOR), inside)
    if ENCODING is not None:
        tile = widen(tile, ENCODING).to(tl.float32)
    if scales is not None:
        block = tile_col * (COLS // BLOCK) + tl.arange(0, COLS // BLOCK)[None, :]
        at = row * scale_row_stride + block * scale_block_stride
        code = tl.load(scales + at, (row < rows) & (block * BLOCK < cols), 0)
        if new_scales is not None:
            new_bits = tl.load(new_scales + row, row < rows, 0.0).to(tl.int32, bitcast=True)
            code = tl.maximum(127 - (((new_bits >> 23) & 0xFF) - code.to(tl.int32)), 1)
        blocks = tile.reshape(ROWS, COLS // BLOCK, BLOCK) * scale_value(code)[:, :, None]
        tile = blocks.reshape(ROWS, COLS)
        if new_scales is not None:
            tile = narrow(infinity_to_nan(tile, tile) if ENCODING == "e5m2" else tile, ENCODING)
    out += batch * out_batch_stride
    tl.store(_tile(out, row, col, out_pitch, OUT_ROW_MAJOR), tile, inside)


@triton.jit
def row_scales(
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_block_stride: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64) * SCALE_ROWS + tl.arange(0, SCALE_ROWS)
    largest = tl.zeros((SCALE_ROWS, SCALE_BLOCKS), tl.int32)
    for start in range(0, blocks, SCALE_BLOCKS):
        block = start + tl.arange(0, SCALE_BLOCKS)[None, :]
        at = row[:, None] * scale_row_stride + block * scale_block_stride
        code = tl.load(scales + at, (row[:, None] < rows) & (block < blocks), 0)
        largest = tl.maximum(largest, code.to(tl.int32))
    tl.store(out + row, scale_value(tl.max(largest, 1)), row < rows)


@triton.jit
def swizzle(
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_block_stride: tl.tensor,
) -> None:
    """The grid covers the padded rows."""
    row = tl.program_id(0).to(tl.int64) * SCALE_ROWS + tl.arange(0, SCALE_ROWS)[:, None]
    for start in range(0, blocks, SCALE_BLOCKS):
        block = start + tl.arange(0, SCALE_BLOCKS)[None, :]
        at = row * scale_row_stride + block * scale_block_stride
        code = tl.load(scales + at, (row < rows) & (block < blocks), 0)
        tl.store(out + swizzled_offset(row, block, blocks), code, block < (blocks + 3) // 4 * 4)
