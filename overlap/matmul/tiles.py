"""The tile shapes of the persistent GEMM, and which suits a product."""

from typing import NamedTuple

from overlap.hardware import Hardware
from overlap.layouts import ceil_div
from overlap.matmul.route import Kernel, Route

# The rows of a run, the number of runs, n and k.
Shape = tuple[int, int, int, int]
DEPTH_BYTES = 128
SHARED_BYTES_PER_SM = 228 * 1024
# The driver's, and barriers and a row of bias.
SHARED_BYTES_RESERVED = 2048
MOST_STAGES = 5
# A tile's start and end take as long as this much more k, unless a second block hides them.
EPILOGUE_DEPTH, HIDDEN_EPILOGUE_DEPTH = 192, 64


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    per_sm: int  # Blocks that fit an SM together.
    speed: float  # Beside cuBLAS in 16 bits.

    def stages(self, out_itemsize: int, hardware: Hardware) -> int:
        result = self.rows * self.cols // 2 * out_itemsize
        # On Blackwell the result also passes through shared memory on its way to the registers.
        result += result // 2 if hardware.block_scales else 0
        room = SHARED_BYTES_PER_SM // self.per_sm - SHARED_BYTES_RESERVED - result
        return min(MOST_STAGES, room // ((self.rows + self.cols) * DEPTH_BYTES))


def _named(*tiles: Tile) -> dict[str, Tile]:
    return {f"{tile.rows}x{tile.cols}": tile for tile in tiles}


_PLAIN = _named(
    Tile(128, 256, 8, 1, 1.03),
    Tile(64, 256, 4, 1, 0.93),
    Tile(128, 128, 4, 2, 0.9),
    Tile(64, 128, 4, 2, 0.68),
)
_FAST_FP8 = {name: tile._replace(speed=1.85 * tile.speed) for name, tile in _PLAIN.items()}
# Precise accumulation waits for every partial sum, so only a second block keeps the SM busy.
_PRECISE_FP8 = _named(Tile(64, 128, 4, 2, 1.0))
_BLOCK_SCALED = _named(Tile(128, 128, 4, 1, 1.3))


def _tiles(route: Route) -> dict[str, Tile]:
    if route.kernel is Kernel.FP8:
        return _FAST_FP8 if route.fast_accum else _PRECISE_FP8
    return _BLOCK_SCALED if route.kernel is Kernel.BLOCK_SCALED else _PLAIN


def tile_count(tile: Tile, shape: Shape) -> int:
    run, runs, n, _ = shape
    return ceil_div(run, tile.rows) * runs * ceil_div(n, tile.cols)


def tile_time(tile: Tile, shape: Shape, sms: int) -> float:
    """What the busiest SM takes, as a count of 16-bit FLOPs at cuBLAS's rate."""
    waves = ceil_div(tile_count(tile, shape), sms)
    depth = shape[3] + (EPILOGUE_DEPTH if tile.per_sm == 1 else HIDDEN_EPILOGUE_DEPTH)
    return waves * 2 * tile.rows * tile.cols * depth / tile.speed


def tile_for(route: Route, shape: Shape, sms: int, name: str) -> Tile:
    """The tile of this name if the route has one, and else the fastest."""
    tiles = _tiles(route)
    return tiles.get(name) or min(tiles.values(), key=lambda tile: tile_time(tile, shape, sms))
