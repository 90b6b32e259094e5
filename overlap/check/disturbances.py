"""Delays and dirt, without which a race would pass by luck."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from overlap import _C
from overlap.comm.link import Link
from overlap.plan.program import Builder

POISON = 0xFF  # NaN in every format.


def pause(device: torch.device, seconds: float) -> _C.Work:
    if device.type != "cuda":
        return _C.CallbackWork(lambda pointers: time.sleep(seconds))
    from overlap.kernels.idle import idle_work

    return idle_work(device, seconds)


def enqueue(device: torch.device, work: _C.Work) -> None:
    index = device.index if device.type == "cuda" else -1
    Builder(device, ()).finish(_C.LocalProgram(index, [work]))(())


def stall(device: torch.device, seconds: float) -> None:
    """Holds up the current stream, or on the CPU this thread."""
    enqueue(device, pause(device, seconds))


def memory_at(device: torch.device, address: int, nbytes: int) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def poison_inbox(link: Link) -> None:
    """No rank may be sending."""
    if link.slot_bytes:
        memory_at(link.device, link.slot(0), link.team.size * link.slot_bytes).fill_(POISON)
        link.synchronize()


def poison_free_memory(device: torch.device) -> None:
    """The allocator hands this out again, as results and as scratch."""
    sizes = [2**bits for bits in range(9, 23)]
    _held = [torch.full((size,), POISON, dtype=torch.uint8, device=device) for size in sizes]


@contextmanager
def before_chunk(link: Link, step: int, work: Callable[[], _C.Work]) -> Iterator[None]:
    """Within this, `work` runs before that step's GEMM. Step 0 has all the work of "fused"."""
    exchange = _C.Exchange

    def changed(
        kind: Any, signature: int, lanes: int, prologue: Any, chunks: Any, *rest: Any
    ) -> Any:
        chunks = [[work(), *each] if at == step else each for at, each in enumerate(chunks)]
        return exchange(kind, signature, lanes, prologue, chunks, *rest)

    link.plans.clear()
    try:
        with mock.patch.object(_C, "Exchange", changed):
            yield
    finally:
        link.plans.clear()
