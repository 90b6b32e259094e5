"""Lays out a plan's pointers and scratch memory, and supplies both when the plan runs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import torch

from overlap import _C
from overlap.layouts import round_up
from overlap.plan.matrix import Matrix
from overlap.plan.recording import Launch, Obstacle, give_up_recording, this_thread

# Pointer 0 is zero. Then come scratch for the whole call, scratch for each of two lanes, and
# the tensors.
_CALL_SCRATCH = 1
_FIRST_TENSOR = 4
SCRATCH_ALIGNMENT = 256

Tensors = Sequence[torch.Tensor | None]


def current_stream(device: torch.device) -> int:
    # The public call builds a Stream object, which costs more than a launch.
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def layouts(tensors: Tensors) -> Hashable:
    """All that a plan knows about its tensors."""
    return tuple([None if t is None else (t.dtype, t.shape, t.stride()) for t in tensors])


class PlanCache[Value]:
    """Forgets the oldest plan when full, so that ever-changing shapes cannot leak."""

    clearings: ClassVar[int] = 0  # Of all caches. Each ends the tapes, which hold plans too.

    def __init__(self, capacity: int = 1024) -> None:
        self._capacity = capacity
        self._plans: dict[Hashable, Value] = {}

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = build()
            if len(self._plans) > self._capacity:
                self._plans.pop(next(iter(self._plans)), None)
        return plan

    def clear(self) -> None:
        self._plans.clear()
        PlanCache.clearings += 1


class Builder:
    def __init__(self, device: torch.device, tensors: Tensors) -> None:
        give_up_recording(Obstacle.PLANNING)
        self.device = device
        self._inputs = (
            None if tensor is None else Matrix.of(base, tensor)
            for base, tensor in enumerate(tensors, _FIRST_TENSOR)
        )
        self._peaks = [0] * _FIRST_TENSOR
        self._used = [0] * _FIRST_TENSOR
        self._region = _CALL_SCRATCH

    def optional(self) -> Matrix | None:
        """The next of the plan's tensors."""
        return next(self._inputs)

    def matrix(self) -> Matrix:
        matrix = self.optional()
        assert matrix is not None
        return matrix

    def scratch(self, dtype: torch.dtype, rows: int, cols: int) -> Matrix:
        region = self._region
        matrix = Matrix.at(region, self._used[region], dtype, rows, cols)
        self._used[region] += round_up(matrix.nbytes, SCRATCH_ALIGNMENT)
        self._peaks[region] = max(self._peaks[region], self._used[region])
        return matrix

    @contextmanager
    def lane(self, index: int) -> Iterator[None]:
        """Scratch taken inside is reused by the next works on the same lane."""
        self._region = _CALL_SCRATCH + 1 + index
        self._used[self._region] = 0
        yield
        self._region = _CALL_SCRATCH

    def finish(self, native: _C.LocalProgram | _C.Schedule) -> "Program":
        return Program(self.device, native, self._peaks[_CALL_SCRATCH:])


class Program:
    def __init__(
        self, device: torch.device, native: _C.LocalProgram | _C.Schedule, scratch: Sequence[int]
    ) -> None:
        self._device = device
        self._enqueue = native.enqueue
        self._first_lane, self._second_lane = scratch[0], scratch[0] + scratch[1]
        self._scratch_bytes = sum(scratch)

    def __call__(self, tensors: Tensors) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if recorder := this_thread.recorder:
            offsets = (0, self._first_lane, self._second_lane)
            launch = Launch(self._enqueue, offsets, self._scratch_bytes, addresses)
            recorder.launch(launch, partial(self._run, addresses))
        else:
            self._run(addresses)

    def _run(self, addresses: list[int]) -> None:
        start = 0
        if self._scratch_bytes:
            # Every lane rejoins the caller's stream, so the allocator may reuse this at once.
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
            start = scratch.data_ptr()
        pointers = [0, start, start + self._first_lane, start + self._second_lane, *addresses]
        self._enqueue(current_stream(self._device), pointers)


_local_programs: PlanCache[Program] = PlanCache()


def run_local(
    key: Hashable, tensors: Tensors, plan: Callable[[Builder], Sequence[_C.Work]]
) -> None:
    """Enqueues works that need no peer. `key` holds all that `plan` uses besides the tensors."""
    assert tensors[0] is not None
    device = tensors[0].device

    def build() -> Program:
        builder = Builder(device, tensors)
        index = device.index if device.type == "cuda" else -1
        return builder.finish(_C.LocalProgram(index, plan(builder)))

    _local_programs.get((device, key, layouts(tensors)), build)(tensors)
