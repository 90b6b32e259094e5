"""The MXFP8 cast: either orientation or both from one read, with logical and swizzled scales."""

import triton
import triton.language as tl

from overlap import _C
from overlap.formats import LARGEST_EXPONENT, SCALE_TILE
from overlap.kernels.codec import BLOCK, NAN_BITS, encoding, narrow, swizzled_offset
from overlap.kernels.loader import kernel_work
from overlap.layouts import round_up
from overlap.plan.program import Builder

# Rows and columns, by which orientations are made: (along rows, along columns).
# A program is one warp, so that no reduction needs shared memory.
TILES = {(True, False): (8, 128), (False, True): (32, 64), (True, True): (32, 64)}


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _cast(
    blocks: tl.tensor,
    AXIS: tl.constexpr,
    ENCODING: tl.constexpr,
    EXPONENT: tl.constexpr,
    CEIL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    amax_bits = tl.reduce(tl.abs(blocks), AXIS, _larger_or_nan).to(tl.int32, bitcast=True)
    finite = amax_bits < 0x7F800000
    # The addend carries into the exponent just when the significand exceeds 1.75.
    code = tl.maximum(((amax_bits + (0x1FFFFF if CEIL else 0)) >> 23) - EXPONENT, 0)
    inverse = tl.where(finite, (254 - code) << 23, NAN_BITS).to(tl.float32, bitcast=True)
    data = narrow(blocks * tl.expand_dims(inverse, AXIS), ENCODING)
    return data, tl.where(finite, code, 255).to(tl.uint8)


@triton.jit
def cast_blocks(
    x: tl.tensor,
    row_data: tl.tensor,
    row_scales: tl.tensor,
    row_swizzled: tl.tensor,
    col_data: tl.tensor,
    col_scales: tl.tensor,
    col_swizzled: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    col_tiles: tl.tensor,
    ENCODING: tl.constexpr,
    EXPONENT: tl.constexpr,
    CEIL: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    # The grid covers whole scale tiles. Masked elements read as zero, which zeroes the padding.
    tile_row = (tl.program_id(0) // col_tiles.to(tl.int32)).to(tl.int64)
    tile_col = (tl.program_id(0) % col_tiles.to(tl.int32)).to(tl.int64)
    row = tile_row * ROWS + tl.arange(0, ROWS)[:, None]
    col = tile_col * COLS + tl.arange(0, COLS)[None, :]
    at, inside = row * cols + col, (row < rows) & (col < cols)
    tile = tl.load(x + at, inside, 0.0).to(tl.float32)
    if row_data is not None:
        data, code = _cast(tile.reshape(ROWS, COLS // BLOCK, BLOCK), 2, ENCODING, EXPONENT, CEIL)
        tl.store(row_data + at, data.reshape(ROWS, COLS), inside)
        block = tile_col * (COLS // BLOCK) + tl.arange(0, COLS // BLOCK)[None, :]
        count = (cols + BLOCK - 1) >> 5
        tl.store(row_scales + row * count + block, code, (row < rows) & (block < count))
        tl.store(row_swizzled + swizzled_offset(row, block, count), code)
    if col_data is not None:
        data, code = _cast(tile.reshape(ROWS // BLOCK, BLOCK, COLS), 1, ENCODING, EXPONENT, CEIL)
        tl.store(col_data + at, data.reshape(ROWS, COLS), inside)
        block = tile_row * (ROWS // BLOCK) + tl.arange(0, ROWS // BLOCK)[:, None]
        count = (rows + BLOCK - 1) >> 5
        tl.store(col_scales + block * cols + col, code, (block < count) & (col < cols))
        tl.store(col_swizzled + swizzled_offset(col, block, count), code)


def plan_cast(builder: Builder, ceil: bool) -> list[_C.Work]:
    """Takes x, then data, scales and swizzled scales for each orientation."""
    x = builder.matrix()
    outputs = {name: builder.optional() for name in cast_blocks.arg_names[1:7]}
    data = outputs["row_data"] or outputs["col_data"]
    assert data is not None
    rows, cols = TILES[bool(outputs["row_data"]), bool(outputs["col_data"])]
    col_tiles = round_up(x.cols, SCALE_TILE) // cols
    work = kernel_work(
        builder.device,
        cast_blocks,
        round_up(x.rows, SCALE_TILE) // rows * col_tiles,
        {"x": x, **outputs, "rows": x.rows, "cols": x.cols, "col_tiles": col_tiles},
        {
            "ENCODING": encoding(data.dtype, builder.device),
            "EXPONENT": LARGEST_EXPONENT[data.dtype],
            "CEIL": ceil,
            "ROWS": rows,
            "COLS": cols,
        },
        aligned=("x", *outputs, "cols"),
        warps=1,
    )
    return [work]
