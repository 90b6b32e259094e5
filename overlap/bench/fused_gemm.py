"""The fused GEMM with nothing to wait for, as on a group of one rank, beside cuBLAS."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import overlap
from overlap.bench.contest import Baseline, Contest, random_matrix
from overlap.bench.shapes import MODELS, Shape
from overlap.bench.timer import Work
from overlap.bench.training import expect_near
from overlap.matmul.operand import Input
from overlap.options import FP8, TILES, Fused

SHAPES = [
    *MODELS["llama3-8b"].shapes(8),
    *MODELS["llama3-70b"].shapes(8),
    *MODELS["llama3-8b"].shapes(2)[1::2],
]
LEAST_BF16_RATIO = 0.9


@contextmanager
def group_of_one() -> Iterator[None]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    overlap.close()
    dist.destroy_process_group()


def _checked(a: Input, b: Input, scaling: FP8 | None, expected: Tensor, tile: str) -> Work:
    work = partial(overlap.all_gather_gemm, a, b, backend=Fused(tile=tile), scaling=scaling)
    result = work()
    expect_near(f"fused with the tile {tile} on {a.shape} × {b.shape}", [result], [expected], 2**-7)
    result.fill_(math.nan)  # The next tile may get this memory, and must write it itself.
    return work


def _contest(shape: Shape, precision: str, a: Input, b: Input, each_tile: bool) -> Contest:
    scaling = None
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        name, target, theirs = "cuBLAS", LEAST_BF16_RATIO, partial(torch.mm, a, b)
    else:
        assert not isinstance(a, Tensor) and not isinstance(b, Tensor)
        scaling, operands = FP8(precision == "fp8_fast"), (a.data, b.data, a.scales, b.scales)
        name, target = "torch._scaled_mm", None
        theirs = partial(
            torch._scaled_mm, *operands, out_dtype=a.source_dtype, use_fast_accum=scaling.fast_accum
        )
    checked, tiles = partial(_checked, a, b, scaling, theirs()), {}
    for tile in TILES if each_tile else ():
        try:
            tiles[tile] = checked(tile)
        except overlap.UnsupportedError:
            continue  # Not every tile fits every precision.
    label, sizes = f"fused GEMM, {precision}", (shape.m, shape.n, shape.k)
    baselines = [Baseline(name, theirs, target)]
    return Contest(label, sizes, checked("auto"), baselines, precision=precision, tiles=tiles)


def contests(shape: Shape, each_tile: bool) -> Iterator[Contest]:
    """Within `group_of_one`."""
    x, weight = random_matrix(shape.m, shape.k), random_matrix(shape.n, shape.k)
    yield _contest(shape, "bf16", x, weight.t(), each_tile)
    a, b = overlap.quantize(x, "fp8"), overlap.quantize(weight, "fp8").t()
    for precision in ("fp8", "fp8_fast"):
        yield _contest(shape, precision, a, b, each_tile)
