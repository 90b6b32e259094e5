"""Buffers and flags under ranks that keep different paces."""

import hashlib
import itertools
import time
from contextlib import nullcontext
from functools import partial
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import overlap
from overlap import _C
from overlap.check.cases import axes_of
from overlap.check.disturbances import (
    before_chunk,
    memory_at,
    pause,
    poison_free_memory,
    poison_inbox,
    stall,
)
from overlap.check.drills.catalogue import drill
from overlap.check.exercise import Course, Form
from overlap.check.stage import LINKED, NAMED, OPERATIONS, Stage, expect, raises
from overlap.comm.link import Link
from overlap.workers import captured

SIZES = (24, 48, 32)
DELAY = 0.003


def _exercises(stage: Stage, operations: tuple[str, ...], **form: Any) -> tuple[Course, list[Any]]:
    course = Course(stage)
    return course, [course.exercise(Form(op, stage.backend, SIZES, **form)) for op in operations]


def _slow(stage: Stage, step: int) -> Any:
    return before_chunk(stage.link, step, partial(pause, stage.device, DELAY))


@drill(*NAMED)
def buffer_reuse(stage: Stage) -> None:
    """Operations alternate, while one rank is slow to read what has arrived."""
    course, exercises = _exercises(stage, ("ag", "rs"))
    attempts = [each.attempt() for _ in range(100) for each in exercises]
    chunked = stage.backend == "ring"
    stage.check("ag")
    with _slow(stage, stage.size - 1) if chunked and stage.is_odd else nullcontext():
        for attempt in attempts:
            if stage.is_odd and not chunked and course.own.random() < 0.2:
                stall(stage.device, DELAY)
            attempt.run()
    course.verify(attempts)


@drill(*NAMED)
def saved_activations(stage: Stage) -> None:
    """Three equal layers and two microbatches all go forward before any goes backward."""
    course, layers = _exercises(stage, ("ag", "rs") * 3, mode="backward")
    attempts = [each.attempt() for _ in range(2) for each in layers]
    for attempt in attempts:
        attempt.forward()
    for attempt in reversed(attempts):
        stall(stage.device, DELAY * stage.is_odd)
        attempt.backward()
    course.verify(attempts)


@drill(*LINKED)
def late_sender(stage: Stage) -> None:
    """One operation repeats on changing shapes. A flag left from the call before would pass."""
    course = Course(stage)
    stage.check("ag")
    for operation in OPERATIONS:
        forms = [Form(operation, stage.backend, (rows, 48, 32)) for rows in (24, 24, 9, 40, 24)]
        attempts = [course.exercise(form).attempt() for form in forms]
        stage.settle()
        poison_inbox(stage.link)
        stage.barrier()
        for attempt in attempts:
            stall(stage.device, 3 * DELAY * stage.is_odd)
            attempt.run()
        course.verify(attempts)


@drill(*LINKED)
def no_counter_to_wrap(stage: Stage) -> None:
    """Calls leave the flags as they found them, so the call after 2^32 others is like the first."""

    def flags() -> list[int]:
        stage.settle()
        link = stage.link
        found = memory_at(stage.device, link.transport.control, _C.CONTROL_BYTES).tolist()
        stage.barrier()
        return found

    stage.check("ag")
    fresh = flags()
    for operation in OPERATIONS * 2:
        stage.check(operation)
        expect(flags() == fresh, f"{operation} has left a trace in the flags")


@drill(*LINKED)
def slow_chunk(stage: Stage) -> None:
    """Each send must wait for the GEMM that makes its data, on whichever stream that runs."""
    course, exercises = _exercises(stage, OPERATIONS)
    stage.check("ag")
    for step in range(stage.size if stage.backend == "ring" else 1):
        attempts = [each.attempt() for each in exercises]
        with _slow(stage, step):
            for attempt in attempts:
                poison_free_memory(stage.device)
                attempt.run()
        course.verify(attempts)


@drill("ring")
def early_signal(stage: Stage) -> None:
    """One rank clears its flags long after the others could have set them."""
    connect = Link._connect

    def slowly(link: Link) -> _C.Transport:
        transport = connect(link)
        time.sleep(0.2 * stage.is_odd)
        return transport

    with mock.patch.object(Link, "_connect", slowly):
        stage.check("ag")


@drill(*LINKED, gpu=True)
def kernel_loads_while_waiting(stage: Stage) -> None:
    """Loading a kernel may wait for the GPU, where an earlier call is waiting for a peer."""
    from overlap.kernels import loader

    stage.check("rs", (128, 512, 64))
    first, unseen = stage.trial("rs"), stage.trial("ar", (72, 328, 200), layout="tn", bias="bias")
    stage.settle()
    loader.load.cache_clear()
    time.sleep(0.2 * stage.is_odd)
    results = [trial.caller(stage.backend)() for trial in (first, unseen)]
    stage.settle()
    first.verify(results[0], "")
    unseen.verify(results[1], "")


@drill(*NAMED, gpu=True)
def graph_replay(stage: Stage) -> None:
    course, graphs = _exercises(stage, OPERATIONS, mode="graph")
    eager = course.exercise(Form("ag", stage.backend, SIZES))
    attempts = [each.attempt() for _ in range(20) for each in (*graphs, eager)]
    for attempt in attempts:
        stall(stage.device, DELAY / 10 * (course.own.random() < 0.2))
        attempt.run()
    course.verify(attempts)


@drill(*LINKED, "cublasmp", gpu=True, own_group=True)
def graph_outlives_growth(stage: Stage) -> None:
    course, (small,) = _exercises(stage, ("rs",), mode="graph")
    attempts = [small.attempt() for _ in range(5)]
    attempts[0].run()
    large = stage.trial("rs", (2048, 2048, 64))
    with raises(overlap.WorkspaceError, r"overlap\.reserve"):
        captured(large.caller(stage.backend))
    large.verify(stage.finish(large.caller(stage.backend)), "")
    # They would get the old workspace's memory, had it been freed.
    torch.cuda.empty_cache()
    sentinels = [torch.zeros(2**21, dtype=torch.uint8, device=stage.device) for _ in range(16)]
    for attempt in attempts[1:]:
        attempt.run()
        stage.check("ag")
    course.verify(attempts)
    expect(not any(each.any() for each in sentinels), "a replay wrote to memory that was freed")
    overlap.close(stage.group)  # While the graph still exists.


@drill(*NAMED)
def token_counts(stage: Stage) -> None:
    for rows, operation in itertools.product((512, 96, 1024, 0), ("ag", "rs")):
        stage.check(operation, (rows, 16, 32))


@drill(*NAMED)
def transposes(stage: Stage) -> None:
    """M, N and K all differ, and ranks need not agree on the layout."""
    layouts = list(itertools.product("nt", repeat=2))
    for operation, turn in itertools.product(OPERATIONS, range(len(layouts))):
        trial = stage.trial(operation, (40, 24, 56), layout="nn")
        a, b = cast(list[Tensor], [trial.a, *trial.weights])
        of_a, of_b = layouts[(turn + stage.rank) % len(layouts)]
        trial.a = a.t().contiguous().t() if of_a == "t" else a
        trial.weights = [b.t().contiguous().t() if of_b == "t" else b]
        trial.verify(stage.finish(trial.caller(stage.backend)), "")


@drill(*LINKED)
def bit_for_bit(stage: Stage) -> str:
    """Whichever rank is late. Another run on the same machine must report the same digest."""
    digest = hashlib.sha256()
    for operation, precision in itertools.product(OPERATIONS, ("bf16", "fp8", "mxfp8")):
        trial = stage.trial(operation, (37, 48, 160), data="normal", precision=precision)
        call, results = trial.caller(stage.backend), []
        for turn in range(4):
            stall(stage.device, DELAY * (turn % stage.size == stage.rank))
            results.append(call())
        first, *others = (each.view(torch.uint8).cpu().numpy().tobytes() for each in results)
        expect(set(others) == {first}, f"{operation} in {precision} changes from call to call")
        digests = stage.gather(hashlib.sha256(first).digest())
        expect(operation != "ar" or len(set(digests)) == 1, "ranks have different sums")
        digest.update(b"".join(digests))
    return f"digest {digest.hexdigest()[:16]}"


@drill(*LINKED)
def random_calls(stage: Stage) -> None:
    """Seeded sequences of calls, with any shape and layout, on groups of any ranks."""
    chance = Course(stage, stage.seed(stage.size)).shared
    members = [range(stage.size), chance.sample(range(stage.size), chance.randint(2, stage.size))]
    groups = [stage.group, stage.new_group(sorted(members[1]))]
    pending = []
    for _ in range(30):
        index, operation = chance.randrange(2), chance.choice(OPERATIONS)
        axes = axes_of(operation, stage.on_gpu, stage.size)
        drawn = {a: chance.choice(axes[a]) for a in ("layout", "form", "bias", "extra")}
        drawn["precision"] = chance.choice(("bf16", "bf16", "fp32", "mxfp8", "e4m3_e4m3"))
        unit = chance.choice((1, 16))
        rows, n, k = (chance.randint(0, 80 // each) * each for each in (1, unit, unit))
        trial = stage.trial(
            operation, (rows, n, k), groups[index * (stage.rank in members[1])], **drawn
        )
        late = chance.randrange(2 * stage.size) == stage.rank
        if stage.rank in members[index]:
            stall(stage.device, DELAY * late)
            pending.append((trial, trial.caller(stage.backend)()))
    for trial, result in pending:
        overlap.synchronize(trial.group)
        trial.verify(result, "")
    if stage.rank in members[1]:
        dist.destroy_process_group(groups[1])
