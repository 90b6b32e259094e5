"""A call that repeats an earlier one's signature is replayed, and must not show it."""

import gc
import weakref
from collections import UserString
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.comm.team import team_of
from overlap.plan.program import PlanCache
from overlap.plan.recording import give_up_recording
from overlap.plan.tape import Tapes
from tests.replays import assert_exact, integers, replays, warm_up

FUNCTIONS = [
    overlap.gemm,
    overlap.all_gather_gemm,
    overlap.gemm_reduce_scatter,
    overlap.gemm_all_reduce,
]


@pytest.fixture(autouse=True)
def _no_tapes():
    PlanCache().clear()


@pytest.fixture
def new(device):
    return partial(integers, device=device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_replays_give_fresh_results(one_rank, new, function, mode):
    with mode(), replays() as played:
        cases = [(new(2, 3, 16), new(8, 16).t(), new(8)) for _ in range(5)]
        results = [function(a, b, bias=bias) for a, b, bias in cases]
    assert len(played) == 3
    for (a, b, bias), result in zip(cases, results, strict=True):
        assert_exact(result, a @ b + bias)
        assert result.untyped_storage().nbytes() == result.nbytes


@pytest.mark.parametrize("scaling", ["fp8", "mxfp8"])
def test_quantised_operands_are_read_anew(new, scaling):
    with replays() as played:
        for turn in range(4):
            a = overlap.quantize(new(32, 64) * 2**turn, scaling, dim=(-1, -2))
            b = overlap.quantize(new(16, 64), scaling).t()
            expected = a.dequantize(torch.float32) @ b.dequantize(torch.float32)
            found = overlap.gemm(a, b, out_dtype=torch.float32)
            assert (found - expected).norm() < 1e-2 * expected.norm()
    assert len(played) == 2


def test_inputs_that_alias_while_recorded_may_part_later(new):
    a, b, both = new(16, 16), new(16, 16), new(24, 16)
    warm_up(lambda: overlap.gemm(a, a))
    with replays() as played:
        assert_exact(overlap.gemm(b, b), b @ b)
    assert played
    for left, right in [(both[:16], both[8:]), (both[8:], both[:16]), (a, b), (b, a), (a, a)]:
        assert_exact(overlap.gemm(left, right), left @ right)


def test_every_layout_has_its_own_tape(new):
    b = new(16, 16)
    for make in (
        lambda: new(16, 16),
        lambda: new(16, 16).t(),
        lambda: new(16, 32)[:, :16],
        lambda: new(16, 32)[:, ::2],
        lambda: new(8, 16),
    ):
        for a in (make() for _ in range(4)):
            assert_exact(overlap.gemm(a, b), a @ b)


def test_an_input_that_needs_a_copy_is_never_replayed(new):
    b = new(16, 16)
    warm_up(lambda: overlap.gemm(new(16, 16), b))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), replays() as played:
            for _ in range(4):
                for a in (new(257)[1:].view(16, 16), new(4, 2, 16).transpose(0, 1)):
                    assert_exact(overlap.gemm(a, b), a @ b)
        assert not played


def test_numbers_and_types_are_part_of_the_signature(new):
    a, b, c = new(8, 16), new(16, 8), new(8, 8)
    for alpha, beta, dtype in [(1, 1, None), (2, 1, None), (2, 3, None), (2, 3, torch.float32)]:
        expected = (alpha * a @ b + beta * c).to(dtype or a.dtype)
        for _ in range(3):
            assert_exact(overlap.gemm(a, b, c, alpha, beta, out_dtype=dtype), expected)
    a, b = a.float(), b.float()
    warm_up(lambda: overlap.gemm(a, b))
    with torch.autocast(a.device.type, torch.bfloat16):
        assert overlap.gemm(a, b).dtype == torch.bfloat16


def test_a_change_of_tf32_is_not_replayed(new):
    call = partial(overlap.gemm, new(8, 16).float(), new(16, 8).float())
    warm_up(call)
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        with replays() as played:
            call()
    finally:
        settings.fp32_precision = before
    assert not played


def test_out_is_filled_whatever_it_aliases(new):
    a, b, c, out = (new(16, 16) for _ in range(4))
    warm_up(lambda: overlap.gemm(a, b, c, out=out))
    warm_up(lambda: overlap.gemm(a, b, out, out=out))
    for addend in (c, out):
        out.copy_(new(16, 16))
        expected, version = a @ b + addend, out._version
        with replays() as played:
            assert overlap.gemm(a, b, addend, out=out) is out
        assert played and out._version > version
        assert_exact(out, expected)
    expected = a @ b + c
    with replays() as played:
        assert_exact(overlap.gemm(a, b, c, out=a), expected)
    assert not played


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dim": 0.0}, TypeError, "dim is 0.0"),
        ({"dim": []}, TypeError, "dim is"),
        ({"backend": UserString("auto")}, TypeError, "backend is"),
        ({"scaling": {}}, TypeError, "scaling is"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype is"),
        ({"group": []}, TypeError, "group is a list"),
        ({"group": "nameless"}, ValueError, "no process group has the name"),
        ({"bias": 0}, TypeError, "bias is a int"),
        ({"a": None}, TypeError, "a is a NoneType"),
        ({"a": torch.eye(16).to_sparse()}, TypeError, "sparse"),
    ],
)
def test_bad_arguments_after_good_ones_are_named(one_rank, change, error, message):
    call = partial(overlap.gemm_reduce_scatter, a=integers(16, 16), b=integers(16, 8))
    warm_up(call)
    for _ in range(3):
        with pytest.raises(error, match=message):
            call(**change)


def test_a_gradient_is_wanted_after_calls_without(new):
    a, b = new(8, 16), new(16, 8).requires_grad_()
    with torch.no_grad():
        warm_up(lambda: overlap.gemm(a, b))
    with replays() as played:
        for _ in range(4):
            a, incoming = new(8, 16), new(8, 8)
            assert_exact(torch.autograd.grad(overlap.gemm(a, b), b, incoming)[0], a.t() @ incoming)
    assert len(played) == 4 + 2


def test_another_thread_replays(new):
    a, b = new(8, 16), new(16, 8)
    warm_up(lambda: overlap.gemm(new(8, 16), b))
    with replays() as played, ThreadPoolExecutor(1) as pool:
        assert_exact(pool.submit(overlap.gemm, a, b).result(), a @ b)
    assert played


def test_a_tape_keeps_neither_tensors_nor_its_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    a, b = integers(8, 16), integers(16, 8)
    watched = [weakref.ref(each) for each in (a, b, team_of(None))]
    for _ in range(3):
        watched.append(weakref.ref(overlap.gemm_all_reduce(a, b).untyped_storage()))
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="there is no process group"):
        overlap.gemm_all_reduce(a, b)
    del a, b
    gc.collect()
    assert not any(each() is not None for each in watched)


def _learnt(tapes, key, call, x):
    for _ in range(2):
        tapes.learn(key, [x], call)
    return tapes.find(key) is not None


def test_only_calls_that_allocate_their_results_get_a_tape():
    x, kept = integers(4, 4), integers(4, 4)
    assert _learnt(Tapes(), 0, lambda: [torch.empty_like(x).t()], x)
    for call in (
        lambda: [torch.empty_like(x).zero_()],
        lambda: [x.t()],
        lambda: [kept],
        lambda: [torch.empty_like(x)] * 2,
        lambda: [torch.empty_like(x)[:2]],
        lambda: give_up_recording() or [torch.empty_like(x)],
    ):
        assert not _learnt(Tapes(), 0, call, x)
    with torch.inference_mode():
        assert _learnt(Tapes(), 0, lambda: [torch.empty_like(x.reshape(-1))], x)
        assert not _learnt(Tapes(), 0, lambda: [torch.empty_like(x.t().reshape(-1))], x)


def test_the_oldest_tape_is_forgotten():
    tapes, x = Tapes(capacity=2), integers(4)
    assert all(_learnt(tapes, key, list, x) for key in range(3))
    assert [tapes.find(key) is not None for key in range(3)] == [False, True, True]
