"""What `auto` and `fused` decide for GPUs that the tests may not have."""

import os
from types import SimpleNamespace

import pytest
import torch

from overlap.backends.cost import Form, Machine, estimates, method_for, whole_route
from overlap.backends.fused.steps import SM_PERCENT, Room, room_on
from overlap.comm.operation import Operation
from overlap.formats import E4M3, Format
from overlap.matmul.route import Recipe
from overlap.matmul.tiles import tile_for
from overlap.options import Fused
from overlap.problem import Problem

CPU, NVLINK, SHARED = torch.device("cpu"), Machine(8, False), Machine(8, True)
BF16, FP8, MXFP8 = Format(torch.bfloat16), Format(E4M3, "fp8"), Format(E4M3, "mxfp8")


def gather(m, n, k, form=BF16, fast_accum=False):
    recipe = Recipe(form, form, fast_accum=fast_accum)
    problem = Problem(Operation.ALL_GATHER, recipe, torch.bfloat16, m // 8, k, (n,))
    return problem, whole_route(problem, 8, CPU)


@pytest.mark.parametrize(
    ("product", "machine", "backend", "transport"),
    [
        (gather(2048, 384, 768), NVLINK, "fused", "kernel"),
        (gather(8192, 7168, 8192), NVLINK, "fused", "copies"),
        (gather(8192, 7168, 8192, FP8, fast_accum=True), NVLINK, "fused", "copies"),
        (gather(8192, 7168, 8192, FP8), NVLINK, "ring", None),
        (gather(8192, 7168, 8192), SHARED, "fused", "kernel"),
    ],
)
def test_auto_follows_the_size_and_the_link(product, machine, backend, transport):
    times = estimates(*product, machine)
    assert min(times, key=times.get) == backend
    assert transport is None or method_for(*product, machine, Fused()).transport == transport


@pytest.mark.parametrize(
    ("product", "persistent"),
    [
        (gather(8 * 37, 384, 768), True),
        (gather(2048, 383, 768), False),
        (gather(2048, 384, 768, MXFP8), False),
        (gather(0, 384, 768), False),
    ],
)
def test_a_named_tile_gets_the_persistent_gemm_where_it_fits(product, persistent):
    method = method_for(*product, NVLINK, Fused("kernel", "128x256"))
    assert (method.form is Form.PERSISTENT) == persistent


@pytest.mark.parametrize(
    ("size", "shape", "persistent"),
    [(8, (4096, 3584, 4096), True), (2, (4096, 3072, 4096), False), (2, (2048, 1152, 768), True)],
)
def test_few_ranks_on_one_gpu_leave_large_products_to_cublaslt(size, shape, persistent):
    problem, route = gather(*shape)
    problem = problem._replace(rows=shape[0] // size)
    method = method_for(problem, route, Machine(size, True), Fused())
    assert (method.form is Form.PERSISTENT) == persistent


def test_a_narrow_product_gets_a_tile_that_fills_its_last_wave():
    _, route = gather(8192, 1280, 8192)
    assert tile_for(route, (1024, 8, 7168, 8192), 132, "auto")[:2] == (128, 256)
    assert tile_for(route, (1024, 8, 1280, 8192), 132, "auto")[:2] == (64, 256)


@pytest.mark.parametrize(
    ("sharers", "percent", "copies", "room"),
    [
        (1, None, True, Room(32, 32)),
        (1, "75", False, Room(24, 24, packs=False)),
        (4, "100", False, Room(32, 16)),
        (4, "100", True, Room(16, 16, packs=False)),
        # A full share for each would starve the cuBLAS kernel of the rank that they wait for.
        (8, None, False, Room(2, 2, packs=False)),
    ],
)
def test_waiting_blocks_leave_room_for_others(monkeypatch, sharers, percent, copies, room):
    properties = SimpleNamespace(multi_processor_count=32)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(os, "environ", {SM_PERCENT: percent} if percent else {})
    assert room_on(CPU, sharers, copies) == room


@pytest.mark.parametrize("percent", ["", "0", "101", "half"])
def test_a_bad_share_of_the_sms_is_named(monkeypatch, percent):
    monkeypatch.setenv(SM_PERCENT, percent)
    with pytest.raises(ValueError, match=f"{SM_PERCENT} is .* from 1 to 100"):
        room_on(CPU, 1, False)
