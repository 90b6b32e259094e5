"""Scenarios for quantised operands that cross ranks."""

import itertools

import torch

import overlap
from overlap.check.verdict import expect_equal


def _normal(seed, *shape, device):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device, torch.bfloat16)


def gathered_bytes_equal_those_of_the_whole_tensor(me):
    weight = _normal(0, 256, 32, device=me.device)
    for backend, scaling, rows in itertools.product(
        me.backends(), ("fp8", "mxfp8"), (32, 96, 128, 160)
    ):
        whole = _normal(rows, me.size * rows, 256, device=me.device)
        shard = whole.chunk(me.size)[me.rank]
        _, gathered = overlap.all_gather_gemm(
            shard, weight, backend=backend, scaling=scaling, return_gathered=True
        )
        expected = overlap.quantize(whole, scaling)
        for part in ("data", "scales", "swizzled_scales")[: 2 + (scaling == "mxfp8")]:
            expect_equal(f"{part} on {backend}", getattr(gathered, part), getattr(expected, part))


def each_shard_is_decoded_by_its_own_scale(me):
    shards = [
        overlap.quantize(_normal(rank, 24, 64, device=me.device) * 1000**rank, "fp8")
        for rank in range(me.size)
    ]
    weight = overlap.quantize(_normal(9, 64, 32, device=me.device), "fp8")
    whole = torch.cat([shard.dequantize(torch.float64) for shard in shards])
    expected = whole @ weight.dequantize(torch.float64)
    for backend in me.backends():
        result, gathered = overlap.all_gather_gemm(
            shards[me.rank], weight, backend=backend, return_gathered=True
        )
        # Row by row, or the largest shard would hide the others.
        for product in (result, overlap.gemm(gathered, weight)):
            assert product.dtype == torch.bfloat16
            assert ((product - expected).norm(dim=1) < expected.norm(dim=1) / 200).all(), backend


def non_finite_input_stays_visible(me):
    weight = _normal(0, 64, 32, device=me.device)
    scalings = ("fp8", "mxfp8", overlap.MXFP8(rebase=True))
    for backend, scaling, bad in itertools.product(me.backends(), scalings, (torch.nan, torch.inf)):
        a = _normal(me.rank, 12, 64, device=me.device)
        if me.rank == 1:
            a[5, 40] = bad
        for function, row in ((overlap.all_gather_gemm, 17), (overlap.gemm_all_reduce, 5)):
            finite = function(a, weight, backend=backend, scaling=scaling).isfinite()
            assert not finite[row].any(), (backend, scaling, bad)
            assert finite.sum() == finite.numel() - 32, (backend, scaling, bad)
