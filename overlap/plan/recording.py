"""Watches one call, to learn whether it does more than allocate memory and enqueue programs."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

Enqueue = Callable[[int, list[int]], None]
Action = Callable[[], object]

_aten = torch.ops.aten
_ALLOCATIONS = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
}


class Obstacle(Enum):
    PLANNING = auto()  # The next such call will find its plans made.
    OTHER_WORK = auto()


@dataclass
class Launch:
    enqueue: Enqueue
    scratch_offsets: Sequence[int]
    scratch_bytes: int
    addresses: Sequence[int]  # Of the tensors.
    inner: "list[Launch] | None" = None  # Those of the task that the program calls back.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.tasks: list[Action] = []


this_thread = _Thread()


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.allocations: list[Tensor] = []  # Kept alive, so that no two get the same address.
        self.launches: list[Launch] = []
        self.obstacle: Obstacle | None = None
        self.check: Action | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        if function.overloadpacket in _ALLOCATIONS:
            self.allocations.append(result)
        # In inference mode, an operation that may either view or copy arrives whole.
        elif not (
            function.is_view
            and isinstance(result, Tensor)
            and _storage_address(result) == _storage_address(arguments[0])
        ):
            self.obstacle = self.obstacle or Obstacle.OTHER_WORK
        return result

    def start(self) -> None:
        if self.obstacle is None:
            this_thread.recorder = self
            _push_mode(self)

    def stop(self) -> None:
        if this_thread.recorder is self:
            this_thread.recorder = None
            _pop_mode()

    def launch(self, launch: Launch, run: Action) -> None:
        """What a program does inside, such as the CPU's callbacks, is its own affair."""
        self.launches.append(launch)
        self.stop()
        run()
        self.start()

    def watch(self, task: Action) -> None:
        """Runs the task that the latest launch calls back."""
        outer, self.launches = self.launches, []
        self.start()
        try:
            task()
        finally:
            self.stop()
            if outer:
                outer[-1].inner = self.launches
            self.launches = outer


def give_up_recording(obstacle: Obstacle = Obstacle.OTHER_WORK) -> None:
    """For work that passes through neither a torch operation nor a program."""
    if recorder := this_thread.recorder:
        recorder.obstacle = obstacle
        recorder.stop()


def check_in_replays(check: Action) -> None:
    """`check` raises if the call may not start, or has failed."""
    if recorder := this_thread.recorder:
        recorder.check = check


def run_beside(task: Action, run: Action) -> None:
    """`run` enqueues one program, which has `run_task` as a callback. That calls `task`."""
    recorder, tasks = this_thread.recorder, this_thread.tasks
    tasks.append(partial(recorder.watch, task) if recorder else task)
    try:
        run()
    finally:
        tasks.pop()


def run_task(pointers: object = None) -> None:
    this_thread.tasks[-1]()
