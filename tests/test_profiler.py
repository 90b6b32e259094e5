"""Calls show in torch's profiler under their own names."""

from collections import Counter

import torch

import overlap
from tests.replays import replays


def test_forward_and_backward_have_named_ranges_and_are_still_replayed(one_rank):
    a, b = torch.ones(4, 8, requires_grad=True), torch.ones(8, 8)
    with torch.profiler.profile() as profile, replays() as played:
        for _ in range(5):
            overlap.gemm_reduce_scatter(overlap.all_gather_gemm(a, b), b).sum().backward()
            overlap.gemm(b, b)
    names = Counter(event.name for event in profile.events() if event.name.startswith("overlap"))
    products = ("all_gather_gemm", "gemm_reduce_scatter")
    expected = ("gemm", *products, *(f"{name}.backward" for name in products))
    assert names == {f"overlap.{name}": 5 for name in expected}
    assert played


def test_a_profiler_does_not_break_the_compilers_graph(one_rank):
    compiled = torch.compile(overlap.gemm_all_reduce, fullgraph=True, backend="eager")
    with torch.profiler.profile() as profile:
        assert compiled(torch.ones(2, 3), torch.ones(3, 1)).tolist() == [[3], [3]]
    assert "overlap::gemm_all_reduce" in {event.name for event in profile.events()}
