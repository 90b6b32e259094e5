"""Calls beside other kernels, streams, threads, groups and backends."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from overlap.backends.fused.steps import SM_PERCENT
from overlap.check.cases import FUSED_FORMS
from overlap.check.disturbances import enqueue, stall
from overlap.check.drills.catalogue import drill
from overlap.check.exercise import Attempt, Course, Form, random_form
from overlap.check.stage import LINKED, NAMED, OPERATIONS, Stage, expect

SIZES = (256, 512, 64)  # Many tiles, each quickly done.
HOLD_SECONDS = 1
WHOLE_SM_BYTES = 200 * 1024


def _attempts(stage: Stage, course: Course, rounds: int, **form: Any) -> list[Attempt]:
    """Whose plans exist, so that making them waits for nothing."""
    sizes = SIZES if stage.on_gpu else (16, 32, 32)
    exercises = [course.exercise(Form(op, stage.backend, sizes, **form)) for op in OPERATIONS]
    for exercise in exercises * 2:
        exercise.attempt().run()
    attempts = [each.attempt() for _ in range(rounds) for each in exercises]
    stage.settle()
    return attempts


def _run_while_held(stage: Stage, course: Course) -> bool:
    """Whether the calls ended before the kernel that holds the SMs gave up."""
    from overlap.kernels.idle import idle_work

    attempts, properties = (
        _attempts(stage, course, 1),
        torch.cuda.get_device_properties(stage.device),
    )
    release, one = (
        torch.full((1,), each, dtype=torch.int32, device=stage.device) for each in (0, 1)
    )
    # Under MPS the ring's all-gather always waits if half are held; see docs/testing.md.
    blocks = properties.multi_processor_count // (4 if stage.backend == "ring" else 2)
    room = min(WHOLE_SM_BYTES, properties.shared_memory_per_block_optin)
    holding = idle_work(stage.device, HOLD_SECONDS, release.data_ptr(), blocks, room)
    stage.settle()
    if stage.is_odd:
        with torch.cuda.stream(torch.cuda.Stream()):
            enqueue(stage.device, holding)
    for attempt in attempts:
        # Where ranks share a GPU, the others must have their places before this rank fills it.
        stage.barrier()
        time.sleep(0.02 * stage.is_odd)
        attempt.run()
        torch.cuda.current_stream().synchronize()
    in_time = release.item() == 0
    release.copy_(one)
    course.verify(attempts)
    return all(stage.gather(in_time))


@drill("ring", "fused_kernel_64x128", gpu=True)
def sms_are_held(stage: Stage) -> None:
    """Another kernel keeps many of one rank's SMs until that rank's calls have ended."""
    # Streams that happen to share a hardware queue may run one after the other.
    several_queues = int(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", 8)) >= 8
    with mock.patch.dict(os.environ, {SM_PERCENT: "100"} if stage.is_odd else {}):
        tries = (_run_while_held(stage, Course(stage)) for _ in range(3 if several_queues else 1))
        expect(any(tries) or not several_queues, "the calls waited for the other kernel to end")


@drill(*LINKED)
def another_groups_collective(stage: Stage) -> None:
    """As FSDP's would, it waits for a late rank while the calls run."""
    course = Course(stage)
    attempts = _attempts(stage, course, 3)
    ones = torch.ones(2**20, device=stage.device)
    dist.all_reduce(ones.clone())
    with torch.cuda.stream(torch.cuda.Stream() if stage.on_gpu else None):
        if stage.on_gpu:
            torch.cuda.synchronize()
        stall(stage.device, 0.05 * stage.is_odd)
        collective: Any = dist.all_reduce(ones, async_op=True)
    for attempt in attempts:
        attempt.run()
    collective.wait()
    course.verify(attempts)
    expect((ones == stage.size).all(), "the other collective's result is wrong")


@drill(*NAMED, gpu=True)
def different_streams(stage: Stage) -> None:
    course, streams = Course(stage), [torch.cuda.Stream() for _ in range(3)]
    attempts = _attempts(stage, course, 10)
    for attempt in attempts:
        with torch.cuda.stream(course.own.choice(streams)):
            stall(stage.device, 0.001 * (course.own.random() < 0.3))
            attempt.run()
    course.verify(attempts)


@drill(*LINKED)
def different_threads(stage: Stage) -> None:
    """Each call comes from another thread, and on a GPU its backward pass from autograd's."""
    course = Course(stage)
    attempts = _attempts(stage, course, 2, mode="backward")
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for attempt in attempts:
            for step in (attempt.forward, attempt.backward):
                course.own.choice((first, second)).submit(step).result()
    course.verify(attempts)


@drill(*FUSED_FORMS, gpu=True)
def two_groups_on_two_streams(stage: Stage) -> None:
    """Kernels that may fill the GPU while they wait must start in one order on all ranks."""
    other = Stage(stage.world, stage.new_group())
    other.backend, courses = stage.backend, [Course(stage), Course(other)]
    attempts = [_attempts(*pair, 1) for pair in zip((stage, other), courses, strict=True)]
    ends = [torch.cuda.Event(enable_timing=True) for _ in courses]
    for group, end in zip(attempts, ends, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            stall(stage.device, 0.05 * (end is ends[0]))
            for attempt in group:
                attempt.run()
            end.record()
    for course, group in zip(courses, attempts, strict=True):
        course.verify(group)
    dist.destroy_process_group(other.group)
    expect(ends[0].elapsed_time(ends[1]) > -25, "the second group's calls overtook the first's")


@drill("auto")
def backends_alternate(stage: Stage) -> None:
    course, backends = Course(stage), stage.available()
    forms = [random_form(course.shared, stage, [backend]) for backend in backends * 4]
    exercises = [*map(course.exercise, forms)]
    attempts = [each.attempt() for each in course.shared.choices(exercises, k=100)]
    for attempt in attempts:
        stall(stage.device, 0.002 * (course.own.random() < 0.1))
        attempt.run()
    course.verify(attempts)
