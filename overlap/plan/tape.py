"""Repeats a recorded call on other tensors, with no checks and no planning."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.layouts import round_up
from overlap.plan.program import SCRATCH_ALIGNMENT, PlanCache, is_capturing
from overlap.plan.recording import Enqueue, Launch, Obstacle, Recorder, run_beside

Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # Shape, strides and type.

# Inductor's allocators cost a third of torch.empty. That for CUDA uses the current device.
_guards: Any = torch._C._dynamo.guards


class _UnknownMemory(Exception):
    """The call used memory that a replay could not find again."""


class _Step(NamedTuple):
    enqueue: Enqueue
    zeros: list[int]  # One for each of the program's pointers.
    places: list[tuple[int, int, int]]  # Which pointer lies how far from which base.
    inner: "list[_Step] | None"


def _enqueue(steps: list[_Step], bases: list[int], stream: int) -> None:
    for enqueue, zeros, places, inner in steps:
        pointers = zeros.copy()
        for index, base, offset in places:
            pointers[index] = bases[base] + offset
        if inner is None:
            enqueue(stream, pointers)
        else:
            run_beside(partial(_enqueue, inner, bases, stream), partial(enqueue, stream, pointers))


def _extent(tensor: Tensor) -> range:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = tensor.data_ptr()
    return range(start, start + (last + 1) * tensor.itemsize if tensor.numel() else start)


class _Memory:
    """Expresses recorded addresses from a replay's bases: inputs, results, and last scratch."""

    def __init__(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], allocations: Sequence[Tensor]
    ) -> None:
        temporaries = set(map(_extent, allocations))
        for result in results:
            if result.numel() and _extent(result) not in temporaries:
                raise _UnknownMemory
            temporaries.discard(_extent(result))
        given = [*inputs, *results]
        self._regions = [(_extent(tensor), base, 0) for base, tensor in enumerate(given)]
        self._scratch, self._used = len(given), 0
        for extent in temporaries:
            self._regions.append((extent, self._scratch, self._used))
            self._used += round_up(len(extent), SCRATCH_ALIGNMENT)
        self.scratch_bytes = self._used
        # An address within two inputs may have come from either, which is only all the same while
        # they lie as far apart as now.
        self.distances: set[tuple[int, int, int]] = set()

    def _place(self, address: int) -> tuple[int, int]:
        found = [
            (base, offset + address - extent.start)
            for extent, base, offset in self._regions
            if address in extent
        ]
        if not found:
            raise _UnknownMemory
        (base, offset), *others = found
        self.distances.update((base, other, offset - theirs) for other, theirs in others)
        return base, offset

    def step(self, launch: Launch, taken: int = 0) -> _Step:
        """Programs that run one after the other share the scratch behind the temporaries.

        `taken` bytes of it belong to programs that run around this one.
        """
        start = self._used + taken
        first_tensor = 1 + len(launch.scratch_offsets)
        places = [
            (index, *self._place(address))
            for index, address in enumerate(launch.addresses, first_tensor)
            if address
        ]
        if launch.scratch_bytes:
            self.scratch_bytes = max(self.scratch_bytes, start + launch.scratch_bytes)
            offsets = enumerate(launch.scratch_offsets, 1)
            places += [(index, self._scratch, start + offset) for index, offset in offsets]
        inner = None
        if launch.inner is not None:
            inner = [self.step(each, taken + launch.scratch_bytes) for each in launch.inner]
        return _Step(launch.enqueue, [0] * (first_tensor + len(launch.addresses)), places, inner)


class Tape:
    """Holds programs and numbers, and no tensor."""

    def __init__(
        self, recorder: Recorder, inputs: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        memory, device = _Memory(inputs, results, recorder.allocations), inputs[0].device
        self._steps = [memory.step(launch) for launch in recorder.launches]
        self._distances, self._check = tuple(memory.distances), recorder.check
        self._forms: list[Form] = [(tuple(r.shape), r.stride(), r.dtype) for r in results]
        self._scratch = memory.scratch_bytes and ((memory.scratch_bytes,), (1,), torch.uint8)
        self._gpu = device.index if device.type == "cuda" else None
        self._empty = getattr(_guards, f"_empty_strided_{device.type}")

    def play(self, bases: list[int]) -> list[Tensor] | None:
        """`bases` starts as the inputs' addresses. Gives None where the tape does not apply."""
        gpu, stream, empty, check = self._gpu, 0, self._empty, self._check
        if gpu is not None:
            # A graph's use of the workspace has to be noted.
            if torch._C._cuda_getDevice() != gpu or torch._C._cuda_isCurrentStreamCapturing():
                return None
            stream = torch._C._cuda_getCurrentRawStream(gpu)
        for first, second, distance in self._distances:
            if bases[second] - bases[first] != distance:
                return None
        if check:
            check()
        results = []
        for form in self._forms:
            result = empty(*form)
            results.append(result)
            bases.append(result.data_ptr())
        if self._scratch:
            scratch = empty(*self._scratch)
            bases.append(scratch.data_ptr())
        _enqueue(self._steps, bases, stream)
        if check and gpu is None:  # On the CPU, the call has already run.
            check()
        return results


def _can_record(device: torch.device) -> bool:
    return device.type != "cuda" or (
        device.index == torch.cuda.current_device() and not is_capturing(device)
    )


class Tapes:
    """Runs the first call with a key, records the second, and replays the others.

    A key holds all that the call's decisions depend on, which includes its inputs' layouts.
    """

    def __init__(self, capacity: int = 2048) -> None:
        self._capacity = capacity
        self._clearings = PlanCache.clearings
        self._tapes: dict[Hashable, Tape] = {}
        self._obstacles: dict[Hashable, Obstacle] = {}

    def find(self, key: Hashable) -> Tape | None:
        if self._clearings != PlanCache.clearings:
            self._clearings, self._tapes, self._obstacles = PlanCache.clearings, {}, {}
        return self._tapes.get(key)

    def learn(
        self, key: Hashable, inputs: Sequence[Tensor], call: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        """Makes a call that no tape has served. One that raises leaves no trace."""
        obstacle = self._obstacles.get(key)
        if obstacle is not Obstacle.PLANNING or not _can_record(inputs[0].device):
            results = call()
            if obstacle is None:
                self._keep(self._obstacles, key, Obstacle.PLANNING)
            return results
        recorder = Recorder()
        recorder.start()
        try:
            results = call()
        finally:
            recorder.stop()
        try:
            if recorder.obstacle is None:
                self._keep(self._tapes, key, Tape(recorder, inputs, results))
        except _UnknownMemory:
            recorder.obstacle = Obstacle.OTHER_WORK
        if recorder.obstacle:
            self._keep(self._obstacles, key, recorder.obstacle)
        return results

    def _keep(self, table: dict[Hashable, Any], key: Hashable, value: object) -> None:
        table[key] = value
        if len(table) > self._capacity:
            table.pop(next(iter(table)), None)
