"""Scenarios for the protocol's rules: reuse, faults, growth, streams and graphs."""

import gc
import itertools
import random
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.comm import memory
from overlap.comm.team import Team
from overlap.workers import captured

OPERATIONS = ("ag", "rs", "ar")


def _stall(me, seconds):
    if me.on_gpu:
        torch.cuda._sleep(int(seconds * 1e9))
    else:
        time.sleep(seconds)


def _finish(trial, backend):
    trial.caller(backend)()
    overlap.synchronize()


def any_mix_of_calls_survives_uneven_ranks(me):
    shared, own, backends = random.Random(0), random.Random(me.rank + 1), me.backends()
    trials = []
    for _ in range(200):
        unit = shared.choice((1, 8))  # The persistent GEMM takes multiples of 8.
        n, k = (unit * shared.randint(1, 90 // unit) for _ in range(2))
        sizes = (shared.choice((0, 1, 7, 64, 130)), n, k)
        operation = shared.choice(OPERATIONS)
        extra = "gathered" if operation == "ag" else "single"
        backend = shared.choice([*backends, "ring", overlap.Ring(streams=1)])
        trials.append((me.trial(operation, sizes, extra=extra), backend))
    results = []
    for trial, backend in trials:
        if own.random() < 0.2:
            _stall(me, 0.003)
        results.append(trial.caller(backend)())
    overlap.synchronize()
    # Only now, so that a result which aliased the workspace would have been overwritten.
    for (trial, _), result in zip(trials, results, strict=True):
        trial.verify(result, "")


def ranks_may_differ_in_layout(me):
    for backend, operation in itertools.product(me.backends(), OPERATIONS):
        trial = me.trial(operation, (64, 48, 32))
        if me.rank == 1:
            trial.a = trial.a.t().contiguous().t()
        if me.rank == 2:
            trial.weights = [trial.weights[0].contiguous()]
        trial.verify(trial.caller(backend)(), "")


def sums_repeat_bit_for_bit(me):
    for backend in me.linked():
        call = me.trial("ar", (133, 40, 304), data="normal").caller(backend)
        first = call()
        for turn in range(9):
            _stall(me, 0.002 * (turn % me.size == me.rank))
            assert torch.equal(call(), first)
        assert all(torch.equal(theirs, first.cpu()) for theirs in me.world.gather(first.cpu()))


def a_bad_argument_signals_no_peer(me):
    me.check("rs")
    if me.rank == 0:
        a, b = torch.ones(7, 4, device=me.device), torch.ones(4, 4, device=me.device)
        with pytest.raises(ValueError, match=r"7 rows .* 3 ranks .* pad them to 9"):
            overlap.gemm_reduce_scatter(a, b, backend="ring")
    me.check("rs")


def a_missing_rank_is_named_and_the_group_refuses_work(me):
    for operation, linked in itertools.product(OPERATIONS, me.linked()):
        me.check(operation, backend=linked)
        me.world.barrier()
        overlap.configure(timeout=0.3)
        trial = me.trial(operation)
        if me.rank != 2:
            with pytest.raises(overlap.PeerError, match=r"gemm.* 0.3 s for data from rank 2"):
                _finish(trial, linked)
        me.world.barrier()
        with pytest.raises(overlap.PeerError):
            _finish(trial, linked)
        for backend in (linked, "torch"):
            with pytest.raises(overlap.PeerError, match=r"overlap\.close"):
                trial.caller(backend)()
        overlap.configure(timeout=20)
        overlap.close()
    me.check("ag")


def a_rank_missing_from_the_first_call_is_named(me):
    overlap.configure(timeout=0.3)
    if me.rank != 1:
        with pytest.raises(overlap.PeerError, match="rank 1 did not join"):
            me.check("ag")


def ranks_that_disagree_all_get_an_error(me):
    odd = me.rank == 1
    disagreements = (
        {"operation": "rs" if odd else "ag"},
        {"operation": "ag", "sizes": (4 if odd else 8, 16, 32)},
        {"operation": "ag", "sizes": (4096 if odd else 8, 16, 32)},  # One rank wants to grow.
        {"operation": "rs", "precision": "fp16" if odd else "bf16"},
        {"operation": "ag", "precision": "mxfp8" if odd else "bf16"},
    )
    for disagreement, backend in itertools.product(disagreements, me.linked()):
        me.check("ag", (64, 16, 32), backend)
        me.world.barrier()
        with pytest.raises(overlap.PeerError, match="another operation, shape, type or scaling"):
            _finish(me.trial(**disagreement), backend)
        me.world.barrier()
        overlap.close()


def a_subgroup_may_come_before_the_world(me):
    pair = dist.new_group([0, 2])
    trials = [me.trial("ag", (rows, 16, 32), pair if me.rank != 1 else None) for rows in (8, 99)]
    for trial in trials if me.rank != 1 else ():
        trial.verify(trial.caller("ring")(), "")
    if me.rank == 1:
        with pytest.raises(ValueError, match="not in the group"):
            overlap.synchronize(pair)
    else:
        overlap.close(pair)
    me.check("ag")


def steady_calls_use_neither_the_store_nor_a_host_wait(me):
    for backend in me.backends():
        overlap.reserve(300, 64, backend=backend, device=me.device)
        trials = [
            me.trial(operation, (rows, 64, 64)) for operation in OPERATIONS for rows in (9, 100)
        ]
        forbidden = AssertionError("a steady call waited for its peers on the host")
        with (
            mock.patch.object(Team, "exchange", side_effect=forbidden),
            mock.patch("torch.cuda.synchronize", side_effect=forbidden),
        ):
            results = [trial.caller(backend)() for trial in trials]
        for trial, result in zip(trials, results, strict=True):
            trial.verify(result, "")


def failing_to_grow_raises_everywhere_and_loses_nothing(me):
    me.check("ag")
    failing = mock.Mock(side_effect=OSError("no memory"))
    patches = (
        mock.patch("os.posix_fallocate", failing),
        mock.patch.object(memory, "_SymmetricMemory", mock.Mock(empty_strided_p2p=failing)),
    )
    if me.rank == 2:
        patches[me.on_gpu].start()
    with pytest.raises(overlap.WorkspaceError, match=r"rank 2 failed in allocating .* no memory"):
        me.check("ag", (512, 16, 32))
    mock.patch.stopall()
    me.check("ag")
    me.check("ag", (512, 16, 32))


def closing_frees_everything(me):
    def held():
        gc.collect()
        me.world.barrier()
        mapped = Path("/proc/self/maps").read_text().count("memfd:overlap")
        free = torch.cuda.mem_get_info()[0] if me.on_gpu else 0
        me.world.barrier()
        return mapped, len(list(Path("/proc/self/fd").iterdir())), free

    readings = []
    for _ in range(3):
        for _ in range(3):
            me.check("ag", (256, 16, 4096))
            overlap.close()
        readings.append(held())
    assert readings[1] == readings[2]
    assert readings[2][0] == 0


def auto_explains_itself(me):
    a = torch.zeros(6, 8, device=me.device)
    explained = overlap.explain(overlap.gemm_reduce_scatter, a, a.t())
    has_fused = len(me.linked()) > 1
    assert explained.backend == ("fused" if has_fused else "torch" if me.on_gpu else "ring")
    assert explained.transport == ("kernel" if has_fused else None)
    assert {explained.backend, *explained.passed_over} == {"fused", "ring", "cublasmp", "torch"}


@pytest.mark.gpu
def the_output_of_a_failed_call_is_nan(me):
    for backend, operation, n in itertools.product(me.linked(), OPERATIONS, (16, 15)):
        extra = "gathered" if operation == "ag" else "single"
        call = me.trial(operation, (64, n, 32), extra=extra).caller(backend)
        call()
        overlap.synchronize()
        graph, replayed = captured(call)
        me.world.barrier()
        overlap.configure(timeout=0.1)
        if me.rank != 2:
            _stall(me, 0.05)  # So that no peer's fault is known when the call starts.
            eager = call()
            graph.replay()
            assert all(tensor.isnan().all() for tensor in (*eager, *replayed))
        me.world.barrier()
        overlap.configure(timeout=20)
        overlap.close()


@pytest.mark.gpu
def calls_on_different_streams_keep_their_order(me):
    streams = [torch.cuda.Stream() for _ in range(3)]
    for backend in me.backends():
        trials = [me.trial(OPERATIONS[turn % 3], (64, 64, 64)) for turn in range(30)]
        torch.cuda.synchronize()
        results = []
        for turn, trial in enumerate(trials):
            with torch.cuda.stream(streams[(turn + me.rank) % 3]):
                _stall(me, 0.001 * (turn % 4 == me.rank))
                results.append(trial.caller(backend)())
        torch.cuda.synchronize()
        for trial, result in zip(trials, results, strict=True):
            trial.verify(result, "")


@pytest.mark.gpu
def a_graph_outlives_growth(me):
    for backend in [each for each in me.backends() if each != "torch"]:
        overlap.close()
        overlap.reserve(3 * 64, 64, backend=backend)
        small, large = me.trial("rs", (64, 64, 64)), me.trial("rs", (2048, 2048, 64))
        with pytest.raises(overlap.WorkspaceError, match=r"overlap\.reserve"):
            captured(large.caller(backend))
        graph, result = captured(small.caller(backend))
        large.verify(large.caller(backend)(), "")
        for _ in range(20):
            result.zero_()
            graph.replay()
            me.check("ag", backend=backend)
            small.verify(result, "")
