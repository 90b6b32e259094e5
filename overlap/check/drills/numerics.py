"""Scales that cross ranks, and the corners of the 8-bit formats."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import overlap
from overlap.check.disturbances import poison_free_memory
from overlap.check.drills.catalogue import drill
from overlap.check.operands import draw
from overlap.check.stage import NAMED, Stage, expect
from overlap.check.verdict import expect_equal
from overlap.formats import E4M3, E5M2
from overlap.options import Scaling

RAGGED = ((160, 2880), (96, 160), (37, 75))


def _normal(stage: Stage, seed: object, *shape: int) -> Tensor:
    return draw(seed, shape, False, torch.bfloat16, stage.device)


def _expect_near_by_row(what: str, found: Tensor, expected: Tensor, bound: float) -> None:
    """Or the largest shard would hide the others."""
    near = (found - expected).norm(dim=1) < bound * expected.norm(dim=1)
    expect(near.all(), f"{what} is wrong in {int((~near).sum())} rows")


@drill(*NAMED)
def shards_keep_their_scales(stage: Stage) -> None:
    """One rank's values are 1000 times the others', in activations and in gradients."""
    keywords = {"group": stage.group, "backend": stage.backend}
    factors = [1000 if rank == stage.odd_rank else 1 for rank in range(stage.size)]
    plain = [_normal(stage, rank, 24, 64) * factor for rank, factor in enumerate(factors)]
    shards = [overlap.quantize(each, "fp8") for each in plain]
    weight = overlap.quantize(_normal(stage, "weight", 64, 32), "fp8")
    whole = torch.cat([each.dequantize(torch.float64) for each in shards])
    expected = whole @ weight.dequantize(torch.float64)
    result, gathered = overlap.all_gather_gemm(
        shards[stage.rank], weight, return_gathered=True, **keywords
    )
    _expect_near_by_row("the result", result, expected, 0.005)
    _expect_near_by_row("the gathered input", overlap.gemm(gathered, weight), expected, 0.005)
    a, b = _normal(stage, "a", 24 * stage.size, 32).requires_grad_(), _normal(stage, "b", 32, 64)
    result = overlap.gemm_reduce_scatter(a, b, scaling="fp8", **keywords)
    (gradient,) = torch.autograd.grad(result, a, plain[stage.rank])
    _expect_near_by_row("the gradient", gradient, torch.cat(plain).double() @ b.double().t(), 0.2)


@drill(*NAMED)
def recomputation(stage: Stage) -> None:
    """Both kinds of checkpointing give the plain gradients, while the inputs grow."""
    keywords = {"group": stage.group, "backend": stage.backend, "scaling": "fp8"}

    def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = overlap.all_gather_gemm(x, up.t(), **keywords).tanh()
        return overlap.gemm_reduce_scatter(hidden, down.t(), **keywords)

    ways: list[Any] = [
        mlp,
        *(partial(checkpoint, mlp, use_reentrant=each) for each in (True, False)),
    ]
    for step in range(5):
        values = [_normal(stage, (stage.rank, s), *s) for s in ((16, 32), (64, 32), (32, 64))]
        gradients = []
        for way in ways:
            leaves = [(each * 3**step).requires_grad_() for each in values]
            way(*leaves).square().sum().backward()
            gradients.append(torch.cat([each.grad.flatten() for each in leaves]))
        for other in gradients[1:]:
            expect_equal("a recomputed gradient", other, gradients[0])


@drill(*NAMED)
def gathered_scales(stage: Stage) -> None:
    """Shards of any height give the bytes of the whole tensor, with no padding among them."""
    weight, keywords = _normal(stage, 0, 256, 32), {"group": stage.group, "backend": stage.backend}
    for scaling, rows, by_columns in itertools.product(
        ("fp8", "mxfp8"), (32, 96, 128, 160), (False, True)
    ):
        whole = _normal(stage, rows, stage.size * rows, 256)
        shard = whole.chunk(stage.size)[stage.rank]
        shard = shard.t().contiguous().t() if by_columns else shard
        _, gathered = overlap.all_gather_gemm(
            shard, weight, scaling=scaling, return_gathered=True, **keywords
        )
        expected = overlap.quantize(whole, scaling)
        for part in ("data", "scales", "swizzled_scales")[: 2 + (scaling == "mxfp8")]:
            expect_equal(part, getattr(gathered, part), getattr(expected, part))


@drill(*NAMED)
def non_finite_input_stays_visible(stage: Stage) -> None:
    weight, keywords = _normal(stage, 0, 64, 32), {"group": stage.group, "backend": stage.backend}
    scalings: list[Scaling] = [overlap.FP8(), overlap.MXFP8(), overlap.MXFP8(rebase=True)]
    rows = {overlap.all_gather_gemm: 12 * stage.odd_rank + 5, overlap.gemm_all_reduce: 5}
    for scaling, bad, function in itertools.product(scalings, (torch.nan, torch.inf), rows):
        a = _normal(stage, stage.rank, 12, 64)
        a[5, 40] = bad if stage.is_odd else 0
        spoiled = ~function(a, weight, scaling=scaling, **keywords).isfinite()
        exact = spoiled[rows[function]].all() and spoiled.sum() == spoiled.shape[1]
        expect(exact, f"{bad} with {scaling} spoils {int(spoiled.sum())} elements, not its row")


@drill("auto", ranks=1)
def scale_padding(stage: Stage) -> None:
    """It is zero in memory that was dirty, and the neighbours of the scales are untouched."""
    for shape in RAGGED:
        x = _normal(stage, shape, *shape)
        poison_free_memory(stage.device)
        guards = [torch.full((512,), 7, dtype=torch.uint8, device=x.device) for _ in range(64)]
        del guards[::2]
        ours, theirs = (overlap.quantize(each, "mxfp8", dim=(0, 1)) for each in (x, x.cpu()))
        for dim in (0, 1):
            swizzled = ours.along(dim).swizzled_scales.cpu()
            expect_equal("the swizzled scales", swizzled, theirs.along(dim).swizzled_scales)
        expect((torch.stack(guards) == 7).all(), "a cast wrote outside its tensors")
        expect(overlap.gemm(ours, ours.t()).isfinite().all(), "padding has reached a product")


@drill("auto", ranks=1)
def every_scale_code(stage: Stage) -> None:
    """With every element. Code 0 is 2^-127, and 255 is NaN."""
    codes = torch.arange(256, dtype=torch.uint8)
    data = torch.zeros(256 * 256, 32, dtype=torch.uint8)
    data[:, 0], scales = codes.repeat(256), codes.repeat_interleave(256)[:, None]
    powers = (codes.double() - 127).exp2().where(codes < 255, torch.nan)
    for dtype, columns in itertools.product((E4M3, E5M2), (1, 32)):
        expected = torch.outer(powers, codes.view(dtype).double()).flatten().bfloat16()
        blocks = overlap.QuantizedTensor(
            data.to(stage.device), scales.to(stage.device), dtype=dtype
        )
        ones = torch.ones(32, columns, dtype=torch.bfloat16, device=stage.device)
        found = overlap.gemm(blocks, ones)[:, 0].cpu()
        same = (found == expected) | (found.isnan() & expected.isnan())
        expect(same.all(), f"{int((~same).sum())} pairs of codes decode wrongly")


@drill("auto", gpu=True, ranks=1)
def offsets_past_two_billion(stage: Stage) -> None:
    """It takes 9 GB on one rank."""
    if not stage.is_odd:
        return
    x = torch.randn(65664, 32768, dtype=torch.bfloat16, device=stage.device)
    x[-1, -1], x[-2, 0] = torch.nan, 99
    for scaling in ("mxfp8", "fp8"):
        whole, tail = (overlap.quantize(each, scaling, dim=(1, 0)) for each in (x, x[-128:]))
        for dim in (0, 1):
            expect_equal("the last rows", whole.along(dim).data[-128:], tail.along(dim).data)
        del whole
    del x
    torch.cuda.empty_cache()
