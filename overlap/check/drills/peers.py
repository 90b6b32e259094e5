"""Peers that are absent, late, failing, or making another call."""

import itertools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import overlap
from overlap import _C
from overlap.backends.cublasmp import backend as cublasmp
from overlap.check.disturbances import before_chunk, stall
from overlap.check.drills.catalogue import drill
from overlap.check.stage import LINKED, OPERATIONS, Stage, expect, raises
from overlap.check.trial import FUNCTIONS
from overlap.comm import topology
from overlap.comm.team import team_of
from overlap.hardware import Hardware
from overlap.workers import captured

MISMATCH = "another operation, shape, type or scaling"
LATE_BY_AT_MOST = 5  # Seconds past the timeout, on a busy machine.


def _patience(stage: Stage) -> float:
    return 0.15 if stage.on_gpu else 1.0


def _start_afresh(stage: Stage) -> None:
    stage.barrier()
    overlap.close(stage.group)


def _without_the_odd_rank(
    stage: Stage, call: Callable[[], object], pattern: str, late: float = 0
) -> None:
    """The others must raise in time, and then all must refuse work."""
    usual, timeout = team_of(stage.group).timeout, _patience(stage)
    overlap.configure(stage.group, timeout=timeout)
    stage.settle()
    if not stage.is_odd:
        time.sleep(late)
        start = time.monotonic()
        with raises(overlap.PeerError, pattern):
            stage.finish(call)
        waited = time.monotonic() - start
        expect(waited < timeout + LATE_BY_AT_MOST, f"the error took {waited:.1f} s")
    stage.barrier()
    with raises(overlap.PeerError):
        stage.finish(call)
    with raises(overlap.PeerError, r"refuses work; overlap\.close"):
        stage.trial("ag").caller("torch")()
    overlap.configure(stage.group, timeout=usual)
    _start_afresh(stage)


def _blame(stage: Stage, operation: str) -> str:
    name = FUNCTIONS[operation].__name__
    return rf"in {name}\b.* {_patience(stage):g} s for data from rank {stage.odd_rank}\b"


@drill(*LINKED)
def absent_peer(stage: Stage) -> None:
    """On a GPU the call returns first, so its outputs must be NaN, in a replay too."""
    for operation, n in zip(OPERATIONS, (16, 16, 15), strict=True):
        extra = "gathered" if operation == "ag" else "single"
        eager = stage.trial(operation, (64, n, 32), extra=extra).caller(stage.backend)
        stage.finish(eager)
        graph, replayed = captured(eager) if stage.on_gpu else (None, ())
        outputs: list[Any] = []

        def call(eager: Any = eager, graph: Any = graph, outputs: Any = outputs) -> None:
            if graph:
                stall(stage.device, 0.02)  # So that no fault is known when the calls start.
                graph.replay()
            outputs.append(eager())

        _without_the_odd_rank(stage, call, _blame(stage, operation))
        for output in (*outputs, replayed) if stage.on_gpu else ():
            expect(all(each.isnan().all() for each in output), "a failed call's output is not NaN")
    stage.check("ag")


@drill(*LINKED, gpu=True)
def absent_peer_first_seen_by_an_eager_call(stage: Stage) -> None:
    for operation in OPERATIONS:
        eager = stage.trial(operation, (64, 16, 32)).caller(stage.backend)
        for _ in range(3):  # The next is served by a tape.
            stage.finish(eager)
        outputs: list[Any] = []

        def call(eager: Any = eager, outputs: Any = outputs) -> None:
            outputs.append(eager())

        _without_the_odd_rank(stage, call, _blame(stage, operation))
        expect(outputs and outputs[0].isnan().all(), "a failed call's output is not NaN")


@drill(*LINKED, ranks=4)
def absent_peer_holds_up_another(stage: Stage) -> None:
    """The first rank to lose patience waits for one that is waiting too, and is not to blame."""
    call = stage.trial("ag").caller(stage.backend)
    stage.finish(call)
    late = stage.rank == stage.odd_rank - 1  # The first to need the absent rank's shard.
    _without_the_odd_rank(stage, call, _blame(stage, "ag"), late * _patience(stage) / 3)


@drill("ring")
def absent_peer_at_the_start(stage: Stage) -> None:
    call = stage.trial("rs").caller(stage.backend)
    _without_the_odd_rank(
        stage, call, f"in gemm_reduce_scatter, rank {stage.odd_rank} did not join"
    )
    stage.check("rs")


@drill("ring")
def absent_peer_during_growth(stage: Stage) -> None:
    stage.check("ag")
    call = stage.trial("rs", (512, 64, 32)).caller(stage.backend)
    _without_the_odd_rank(stage, call, _blame(stage, "rs"))


@drill(*LINKED)
def peer_raises_in_a_call(stage: Stage) -> None:
    """The others learn of it at once, long before their timeout."""

    def fail(pointers: object) -> None:
        raise ZeroDivisionError

    stage.check("ar")
    call = stage.trial("ar").caller(stage.backend)
    stage.settle()
    blame = f"rank {stage.odd_rank} raised an error in the middle of gemm_all_reduce"
    if stage.is_odd:
        with before_chunk(stage.link, 0, lambda: _C.CallbackWork(fail)), raises(ZeroDivisionError):
            call()
    with raises(overlap.PeerError, blame):
        stage.finish(call)


@drill(*LINKED)
def slow_peer(stage: Stage) -> None:
    """It is no fault, at the start, in growth or later. The default timeout is the group's."""
    expected = stage.group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    expect(team_of(stage.group).timeout == expected, "the timeout is not the process group's")
    for rows in (8, 8, 99):
        time.sleep(2 * _patience(stage) * stage.is_odd)
        stage.check("rs", (rows, 16, 32))


@drill(*LINKED)
def peer_disagrees(stage: Stage) -> None:
    odd = stage.is_odd
    disagreements: list[dict[str, Any]] = [
        {"operation": "rs" if odd else "ag"},
        {"operation": "ag", "sizes": (4 if odd else 8, 16, 32)},
        {"operation": "ag", "sizes": (4096 if odd else 8, 16, 32)},  # One rank wants to grow.
        {"operation": "rs", "precision": "fp16" if odd else "bf16"},
        {"operation": "ag", "precision": "mxfp8" if odd else "bf16"},
    ]
    for disagreement in disagreements:
        stage.check("ag", (64, 16, 32))
        call, outputs = stage.trial(**disagreement).caller(stage.backend), []
        stage.barrier()
        with raises(overlap.PeerError, MISMATCH):
            outputs.append(call())
            overlap.synchronize(stage.group)
        expect(all(each.isnan().all() for each in outputs), "a failed call's output is not NaN")
        _start_afresh(stage)


@drill("auto", own_group=True)
def libraries_differ(stage: Stage) -> None:
    """One rank is on another host, with no cuBLASMp and an older CUDA. All must choose alike."""
    here = topology._here(stage.device)
    elsewhere = here._replace(system="another", hardware=Hardware(True, True, False, False, False))
    choices = []
    with (
        mock.patch.object(topology, "_here", return_value=elsewhere if stage.is_odd else here),
        mock.patch.object(
            cublasmp,
            "cublasmp_refusal",
            (lambda: "it is missing") if stage.is_odd else cublasmp.cublasmp_refusal,
        ),
    ):
        for rows, operation in itertools.product((8, 2048), OPERATIONS):
            a = torch.empty(rows * stage.size, 1024, dtype=torch.bfloat16, device=stage.device)
            explained = overlap.explain(FUNCTIONS[operation], a, a.t(), group=stage.group)
            choices.append(explained.backend)
    expect(set(choices) == {"torch"}, f"this rank chose {choices}")
    for backend in ("ring", "cublasmp"):
        with raises(overlap.UnsupportedError):
            stage.require(backend)


@drill(*LINKED, ranks=3)
def subgroup_comes_first(stage: Stage) -> None:
    """Whatever numbers the steps of a set-up must belong to the group."""
    pair = stage.new_group([0, 2])
    for rows in (8, 99):
        trial = stage.trial("ag", (rows, 16, 32), pair if stage.rank in (0, 2) else None)
        if stage.rank in (0, 2):
            trial.verify(stage.finish(trial.caller(stage.backend), pair), "")
    stage.check("ag")
    if stage.rank in (0, 2):
        dist.destroy_process_group(pair)
