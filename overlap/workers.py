"""What the commands share once they run as ranks: a device, groups, a watchdog and graphs."""

import faulthandler
import gc
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import overlap

CPU_RIG = "the CPU"
_notices: list[threading.Timer] = []


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device

    def gather[Value](self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=_control_group())
        return values

    def any(self, flag: bool) -> bool:
        """Also a barrier."""
        flags = torch.tensor([flag], dtype=torch.uint8)
        if self.size > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=_control_group())
        return bool(flags)

    def barrier(self) -> None:
        self.any(False)


@cache
def _control_group() -> Any:
    """Apart from the groups under test, so that it outlives their failures."""
    return dist.new_group(backend="gloo")


@contextmanager
def joined(kind: str | None) -> Iterator[World]:
    """Inside another, this shares its group."""
    nested, device = dist.is_initialized(), overlap.init(kind)
    world = World(dist.get_rank(), dist.get_world_size(), device)
    world.barrier()
    yield world
    if nested:
        return
    # After an exception the other ranks may never get here, so this is not a `finally`.
    watch(60, "shutting down")
    gc.collect()  # NCCL would wait for any graph that is left.
    overlap.close()
    world.barrier()
    dist.destroy_process_group()
    unwatch()


def watch(seconds: float, what: str) -> None:
    """Ends the process unless called again in time. NCCL and cuBLASMp have no other bound."""
    unwatch()
    message = f"rank {os.environ.get('RANK', 0)} is stuck in {what}\n"
    _notices.append(threading.Timer(0.9 * seconds, sys.stderr.write, [message]))
    _notices[0].daemon = True
    _notices[0].start()
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def unwatch() -> None:
    faulthandler.cancel_dump_traceback_later()
    if _notices:
        _notices.pop().cancel()


def captured[Value](work: Callable[[], Value]) -> tuple[torch.cuda.CUDAGraph, Value]:
    """Unlike torch.cuda.graph, this keeps the allocator's cache, which is slow to refill."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # As for an empty product.
        # NCCL's watchdog thread polls events meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        gc.disable()  # Collecting an earlier graph would spoil the capture.
        try:
            return graph, work()
        finally:
            gc.enable()
            graph.capture_end()


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
