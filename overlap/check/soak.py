"""Very many mixed calls on uneven ranks, each verified, with an eye on memory."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import psutil
import torch

from overlap.check.disturbances import poison_free_memory, poison_inbox, stall
from overlap.check.exercise import Attempt, Course, Exercise, random_form
from overlap.check.stage import LINKED, Stage, expect
from overlap.options import Ring

BATCH = 50  # Calls that are under way together.
CALLS_PER_FORM, MOST_FORMS = 25, 160
PRECISIONS = ("bf16", "bf16", "bf16", "fp16", "fp32", "fp8", "mxfp8")
DELAYED_SHARE, LONGEST_DELAY = 0.03, 1e-3
MB = 2**20


class Holdings(NamedTuple):
    host_bytes: int
    python_objects: int
    descriptors: int
    workspace_bytes: int
    gpu_bytes: int  # In use on the whole GPU.


# Allocators take memory in large steps.
ALLOWANCE = Holdings(16 * MB, 2000, 0, 0, 16 * MB)


def holdings(stage: Stage) -> Holdings:
    gc.collect()
    stage.settle()
    used = 0
    if stage.on_gpu:
        torch.cuda.empty_cache()
        stage.barrier()
        free, total = torch.cuda.mem_get_info()
        used = total - free
        stage.barrier()
    ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would still count.
    process, workspace = psutil.Process(), stage.link.held_bytes
    resident = process.memory_info().rss
    return Holdings(resident, sys.getallocatedblocks(), process.num_fds(), workspace, used)


class Soak:
    def __init__(self, stage: Stage, calls: int, seed: int) -> None:
        self._stage, self._course = stage, Course(stage, seed)
        self.batches = -(-calls // BATCH)
        self._linked = stage.available(LINKED)
        self.backends = stage.available()
        self._streams = [torch.cuda.Stream() for _ in range(2)] if stage.on_gpu else []
        count = min(MOST_FORMS, -(-calls // CALLS_PER_FORM))
        stage.check("ag")
        self._exercises = [self._exercise() for _ in range(count)]
        self.growth = Holdings(0, 0, 0, 0, 0)

    def _exercise(self) -> Exercise:
        chance, linked = self._course.shared, [*self._linked, Ring(streams=1)]
        form = random_form(chance, self._stage, [*linked, *linked, *self.backends, "auto"])
        graphs = self._stage.on_gpu and form.backend in linked and form.sizes[0] > 0
        mode = chance.choice(["backward", "graph" if graphs else "forward", *["forward"] * 6])
        precision, transposed = chance.choice(PRECISIONS), chance.random() < 0.75
        form = form._replace(precision=precision, transposed=transposed, mode=mode)
        return self._course.exercise(form)

    def _run(self, attempts: list[Attempt]) -> None:
        stage, own = self._stage, self._course.own
        poison_free_memory(stage.device)
        stage.settle()
        poison_inbox(stage.link)
        stage.barrier()
        for attempt in attempts:
            form = attempt.exercise.form
            aside = self._streams and form.backend in self._linked and form.mode == "forward"
            aside = aside and own.random() < 0.2
            with torch.cuda.stream(own.choice(self._streams)) if aside else nullcontext():
                if own.random() < DELAYED_SHARE:
                    stall(stage.device, LONGEST_DELAY * own.random() ** 2)
                attempt.run()
        self._course.verify(attempts)

    def _batch(self) -> None:
        self._run(
            [each.attempt() for each in self._course.shared.choices(self._exercises, k=BATCH)]
        )

    def steps(self) -> Iterator[None]:
        """One for each batch. Memory counts from a fifth of the way on."""
        # The first round grows the workspace, the second plans for it, and the third is recorded.
        for _ in range(3):
            self._run([each.attempt() for each in self._exercises])
        before = None
        for batch in range(self.batches):
            if batch == self.batches // 5:
                before = holdings(self._stage)
            self._batch()
            yield
        assert before is not None
        after = holdings(self._stage)
        self.growth = Holdings(*(late - early for late, early in zip(after, before, strict=True)))
        for name, grown, allowed in zip(Holdings._fields, self.growth, ALLOWANCE, strict=True):
            expect(grown <= allowed, f"{name.replace('_', ' ')} grew by {grown}")
