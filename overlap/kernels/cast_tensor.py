"""The per-tensor FP8 cast, and the amax that its scale comes from."""

import triton
import triton.language as tl

from overlap import _C
from overlap.formats import LARGEST
from overlap.kernels.codec import encoding, infinity_to_nan, narrow
from overlap.kernels.loader import kernel_work
from overlap.layouts import ceil_div
from overlap.plan.program import Builder
from overlap.quant import reference

AMAX_BLOCK = tl.constexpr(16384)
TILE_ROWS, TILE_COLS = tl.constexpr(64), tl.constexpr(128)
SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)


@triton.jit
def clear(amax: tl.tensor) -> None:
    tl.store(amax, 0.0)


@triton.jit
def finite_amax(x: tl.tensor, amax: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0).to(tl.int64) * AMAX_BLOCK + tl.arange(0, AMAX_BLOCK)
    magnitude = tl.abs(tl.load(x + at, at < count, 0.0).to(tl.float32))
    largest = tl.max(tl.where(magnitude < float("inf"), magnitude, 0.0))
    # Non-negative floats order as their bits do.
    bits = largest.to(tl.int32, bitcast=True)
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def cast_tensor(
    x: tl.tensor,
    scale: tl.tensor,
    amaxes: tl.tensor,
    row_major: tl.tensor,
    col_major: tl.tensor,
    amax_count: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    col_major_pitch: tl.tensor,
    col_tiles: tl.tensor,
    ENCODING: tl.constexpr,
    MAX: tl.constexpr,
) -> None:
    """With `amaxes`, derives the scale and writes it. Without, reads it."""
    tile_row = (tl.program_id(0) // col_tiles.to(tl.int32)).to(tl.int64)
    tile_col = (tl.program_id(0) % col_tiles.to(tl.int32)).to(tl.int64)
    row = tile_row * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    col = tile_col * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    inside = (row < rows) & (col < cols)
    tile = tl.load(x + row * cols + col, inside, 0.0).to(tl.float32)
    if amaxes is not None:
        amax = tl.load(amaxes)
        for rank in range(1, amax_count):
            amax = tl.maximum(amax, tl.load(amaxes + rank))
        multiplier = tl.where(amax == 0, 1.0, tl.maximum(tl.div_rn(amax, MAX), SMALLEST_SCALE))
        tl.store(scale, multiplier, tl.program_id(0) == 0)
    else:
        multiplier = tl.load(scale)
    data = narrow(infinity_to_nan(tile * tl.div_rn(1.0, multiplier), tile), ENCODING)
    if row_major is not None:
        tl.store(row_major + row * cols + col, data, inside)
    if col_major is not None:
        tl.store(
            col_major + col * col_major_pitch + row, data, (row < col_major_pitch) & (col < cols)
        )


def plan_amax(builder: Builder) -> list[_C.Work]:
    x, amax = builder.matrix(), builder.matrix()
    count = x.rows * x.cols
    return [
        kernel_work(builder.device, clear, 1, {"amax": amax}, {}, warps=1),
        kernel_work(
            builder.device,
            finite_amax,
            ceil_div(count, AMAX_BLOCK.value),
            {"x": x, "amax": amax, "count": count},
            {},
            aligned=("x", "count"),
            warps=8,
        ),
    ]


def plan_cast(builder: Builder) -> list[_C.Work]:
    x, scale = builder.matrix(), builder.matrix()
    amaxes, row_major, col_major = builder.optional(), builder.optional(), builder.optional()
    data = row_major or col_major
    assert data is not None
    # Even an empty tensor gets its scale written.
    col_tiles = max(1, ceil_div(x.cols, TILE_COLS.value))
    work = kernel_work(
        builder.device,
        cast_tensor,
        max(1, ceil_div(x.rows, TILE_ROWS.value)) * col_tiles,
        {
            "x": x,
            "scale": scale,
            "amaxes": amaxes,
            "row_major": row_major,
            "col_major": col_major,
            "amax_count": amaxes.cols if amaxes else None,
            "rows": x.rows,
            "cols": x.cols,
            "col_major_pitch": x.rows if col_major else None,
            "col_tiles": col_tiles,
        },
        {"ENCODING": encoding(data.dtype, builder.device), "MAX": LARGEST[data.dtype]},
        aligned=("x", "row_major", "col_major", "cols", "col_major_pitch"),
    )
    return [work]
