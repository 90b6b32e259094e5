"""The MXFP8 cast: either orientation or both from one read, with logical and swizzled scales."""

import triton
import triton.language as tl

from overlap import _C
from overlap.formats import LARGEST_EXPONENT, SCALE_TILE
from overlap.kernels.codec import BLOCK, NAN_BITS, encoding, narrow, swizzled_offset
from overlap.kernels.loader import kernel_work
from overlap.plan.matrix import round_up
from overlap.plan.program import Builder

# A patch is split among programs of one warp, so that no reduction needs shared memory. Each makes
# one orientation, since both at once need too many registers. They run side by side, so the patch
# is read from memory once and then from L2.
PATCH_ROWS, PATCH_COLS = tl.constexpr(32), tl.constexpr(128)
ROW_PROGRAMS, COL_PROGRAMS = 4, 2


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _cast_tile(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    swizzled: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALONG_ROWS: tl.constexpr,
    ENCODING: tl.constexpr,
    EXPONENT: tl.constexpr,
    CEIL: tl.constexpr,
) -> None:
    row, col = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :]
    at, inside = row * cols + col, (row < rows) & (col < cols)
    # Masked elements read as zero, which also zeroes the padding of the swizzled scales.
    tile = tl.load(x + at, inside, 0.0).to(tl.float32)
    if ALONG_ROWS:
        blocks = tile.reshape(ROWS, COLS // BLOCK, BLOCK)
    else:
        blocks = tile.reshape(ROWS // BLOCK, BLOCK, COLS)
    axis: tl.constexpr = 2 if ALONG_ROWS else 1
    amax_bits = tl.reduce(tl.abs(blocks), axis, _larger_or_nan).to(tl.int32, bitcast=True)
    finite = amax_bits < 0x7F800000
    # The addend carries into the exponent just when the significand exceeds 1.75.
    code = tl.maximum(((amax_bits + (0x1FFFFF if CEIL else 0)) >> 23) - EXPONENT, 0)
    inverse = tl.where(finite, (254 - code) << 23, NAN_BITS).to(tl.float32, bitcast=True)
    scaled = blocks * tl.expand_dims(inverse, axis)
    tl.store(data + at, narrow(scaled.reshape(ROWS, COLS), ENCODING), inside)

    code = tl.where(finite, code, 255).to(tl.uint8)
    if ALONG_ROWS:
        block, count = (left >> 5) + tl.arange(0, COLS // BLOCK)[None, :], (cols + BLOCK - 1) >> 5
        tl.store(scales + row * count + block, code, (row < rows) & (block < count))
        tl.store(swizzled + swizzled_offset(row, block, count), code)
    else:
        block, count = (top >> 5) + tl.arange(0, ROWS // BLOCK)[:, None], (rows + BLOCK - 1) >> 5
        tl.store(scales + block * cols + col, code, (block < count) & (col < cols))
        tl.store(swizzled + swizzled_offset(col, block, count), code)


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
    patches_across: tl.tensor,
    ENCODING: tl.constexpr,
    EXPONENT: tl.constexpr,
    CEIL: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    FOR_COLS: tl.constexpr,
) -> None:
    """FOR_ROWS and FOR_COLS programs work on each patch. The grid covers whole scale tiles."""
    patch, part = (
        tl.program_id(0) // (FOR_ROWS + FOR_COLS),
        tl.program_id(0) % (FOR_ROWS + FOR_COLS),
    )
    top = (patch // patches_across.to(tl.int32)).to(tl.int64) * PATCH_ROWS
    left = (patch % patches_across.to(tl.int32)).to(tl.int64) * PATCH_COLS
    # fmt: off
    if FOR_ROWS and part < FOR_ROWS:
        height: tl.constexpr = PATCH_ROWS // FOR_ROWS
        _cast_tile(x, row_data, row_scales, row_swizzled, top + part * height, left, rows, cols,
                   height, PATCH_COLS, True, ENCODING, EXPONENT, CEIL)
    if FOR_COLS and part >= FOR_ROWS:
        width: tl.constexpr = PATCH_COLS // FOR_COLS
        _cast_tile(x, col_data, col_scales, col_swizzled, top, left + (part - FOR_ROWS) * width,
                   rows, cols, PATCH_ROWS, width, False, ENCODING, EXPONENT, CEIL)
    # fmt: on


def plan_cast(builder: Builder, ceil: bool) -> list[_C.Work]:
    """Takes x, then data, scales and swizzled scales for each orientation."""
    x = builder.matrix()
    outputs = {name: builder.optional() for name in cast_blocks.arg_names[1:7]}
    data = outputs["row_data"] or outputs["col_data"]
    assert data is not None
    for_rows = ROW_PROGRAMS if outputs["row_data"] else 0
    for_cols = COL_PROGRAMS if outputs["col_data"] else 0
    across = round_up(x.cols, SCALE_TILE) // PATCH_COLS.value
    work = kernel_work(
        builder.device,
        cast_blocks,
        round_up(x.rows, SCALE_TILE) // PATCH_ROWS.value * across * (for_rows + for_cols),
        {"x": x, **outputs, "rows": x.rows, "cols": x.cols, "patches_across": across},
        {
            "ENCODING": encoding(data.dtype, builder.device),
            "EXPONENT": LARGEST_EXPONENT[data.dtype],
            "CEIL": ceil,
            "FOR_ROWS": for_rows,
            "FOR_COLS": for_cols,
        },
        aligned=("x", *outputs, "cols"),
        warps=1,
    )
    return [work]
