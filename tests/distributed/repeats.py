"""Scenarios for calls that repeat a signature, and are replayed."""

import itertools
from functools import partial

import pytest
import torch

import overlap
from overlap.workers import captured
from tests.replays import assert_exact, integers, replays, warm_up

OPERATIONS = ("ag", "rs", "ar")


def _repeat(me, count, *case, backend="ring", **axes):
    """Returns how many of the calls were replays. Each has new values."""
    trials = [me.trial(*case, **axes) for _ in range(count)]
    calls = [trial.caller(backend) for trial in trials]
    with replays() as played:
        results = [call() for call in calls]
    overlap.synchronize()
    for trial, result in zip(trials, results, strict=True):
        trial.verify(result, "")
    return len(played)


def every_operation_is_replayed_with_new_values(me):
    for operation in OPERATIONS:
        assert _repeat(me, 5, operation) >= 2
    assert _repeat(me, 5, "ag", extra="gathered") >= 2
    assert _repeat(me, 5, "rs", (0, 16, 32)) >= 2


def quantising_calls_are_replayed_where_kernels_cast(me):
    for operation, precision in itertools.product(OPERATIONS, ("fp8", "mxfp8")):
        played = _repeat(me, 5, operation, (32, 32, 64), precision=precision)
        assert (played >= 2) == me.on_gpu


def other_backends_are_never_replayed(me):
    for backend, operation in itertools.product(("torch", "cublasmp"), OPERATIONS):
        if backend in me.available():
            assert _repeat(me, 4, operation, backend=backend) == 0


def ranks_may_be_at_different_stages(me):
    overlap.reserve(64, 64, device=me.device)
    for operation, turn in itertools.product(OPERATIONS, range(6)):
        trial = me.trial(operation)
        if turn >= 2 + me.rank:
            trial.a = trial.a.t().contiguous().t()
        trial.verify(trial.caller("ring")(), "")


def no_tape_outlives_growth_or_closing(me):
    for operation in OPERATIONS:
        for change in (partial(me.check, "ag", (512, 16, 32)), overlap.close):
            assert _repeat(me, 4, operation)
            change()
            assert _repeat(me, 1, operation) == 0
            assert _repeat(me, 4, operation)


def a_replay_raises_faults(me):
    call = me.trial("rs").caller("ring")
    warm_up(call)
    overlap.synchronize()
    me.world.barrier()
    overlap.configure(timeout=0.3)
    if me.rank != 2:
        with pytest.raises(overlap.PeerError, match="for data from rank 2"):
            call()
            assert me.on_gpu, "a call on the CPU raises at once"
            torch.cuda.synchronize()
            call()
    me.world.barrier()
    with pytest.raises(overlap.PeerError):
        call()
        overlap.synchronize()


def training_steps_are_replayed(me):
    new = partial(integers, device=me.device, generator=torch.Generator().manual_seed(me.rank))

    def step(backend, leaves, incoming):
        x, gate, up, down = leaves
        first, second = overlap.all_gather_gemm(x, [gate.t(), up.t()], backend=backend)
        y = overlap.gemm_reduce_scatter(first + second, down.t(), backend=backend)
        return y, *torch.autograd.grad(y, leaves, incoming)

    for _ in range(5):
        shapes = [(4, 8), (8, 8), (8, 8), (8, 8)]
        arguments = [new(*shape).requires_grad_() for shape in shapes], new(4, 8)
        with replays() as played:
            found = step("ring", *arguments)
        assert_exact(found, step("torch", *arguments))
    assert len(played) == 4  # Two products, forward and backward.


@pytest.mark.gpu
def a_replay_follows_the_stream_and_a_capture_keeps_its_workspace(me):
    trial = me.trial("rs", (64, 64, 64))
    call = trial.caller("ring")
    warm_up(call)
    torch.cuda.synchronize()
    values = trial.a.clone()
    trial.a.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), replays() as played:
        torch.cuda._sleep(10**7)
        trial.a.copy_(values)
        result = call()
    torch.cuda.synchronize()
    assert played
    trial.verify(result, "")
    graph, result = captured(call)
    me.check("rs", (2048, 2048, 64))
    result.zero_()
    graph.replay()
    trial.verify(result, "")
