"""One rank's part in a check that takes many calls, and in which ranks act differently."""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import overlap
from overlap.check.cases import FORCED, FUSED_FORMS, Case
from overlap.check.trial import Trial
from overlap.check.verdict import Mismatch
from overlap.comm.link import Link, link_of
from overlap.comm.team import team_of
from overlap.comm.topology import NVSHMEM, memory_kind
from overlap.options import Options
from overlap.workers import World

OPERATIONS = ("ag", "rs", "ar")
LINKED = ("ring", *FUSED_FORMS)  # They keep all of the protocol's rules.
NAMED = (*LINKED, "cublasmp", "torch")
SMALL = (8, 16, 32)


class CalledOff(Exception):
    """Another rank has failed."""


def options_of(backend: str) -> str | Options:
    return FORCED.get(backend, backend)


def expect(truth: object, complaint: str) -> None:
    if not truth:
        raise Mismatch(complaint)


@contextmanager
def raises(kind: type[Exception], pattern: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        expect(re.search(pattern, str(error)), f"the error does not say {pattern!r}: {error}")
    else:
        raise Mismatch(f"there was no {kind.__name__} that says {pattern!r}")


def reserve_if_needed(world: World, subgroup: Any, width: int) -> None:
    """For a square of `width` on each rank. Every rank of the world calls it, member or not."""
    if memory_kind(world.device) == NVSHMEM:
        alone, _ = dist.new_subgroups(1)
        rows, group = width * world.size, subgroup or alone
        overlap.reserve(rows, width, torch.float32, group=group, device=world.device)
        dist.destroy_process_group(alone)


class Stage:
    """`group` has all of the world's ranks."""

    def __init__(self, world: World, group: Any, backend: str = "ring") -> None:
        self.world, self.group, self.backend = world, group, options_of(backend)
        self.rank, self.size, self.device = world
        self.on_gpu = self.device.type == "cuda"
        self.odd_rank = self.size // 2  # The one that misbehaves.
        self.is_odd = self.rank == self.odd_rank
        self._trials = 0

    @property
    def link(self) -> Link:
        return link_of(team_of(self.group), self.device)

    def new_group(self, ranks: list[int] | None = None) -> Any:
        group = dist.new_group(ranks, timedelta(seconds=team_of(self.group).timeout))
        if ranks and len(ranks) < self.size:
            reserve_if_needed(self.world, group if self.rank in ranks else None, 256)
        return group

    def barrier(self) -> None:
        """A rank that has failed meets it with `world.any(True)`."""
        if self.world.any(False):
            raise CalledOff

    def gather[Value](self, value: Value) -> list[Value]:
        self.barrier()
        return self.world.gather(value)

    def settle(self) -> None:
        """Afterwards no rank has work under way."""
        overlap.synchronize(self.group)
        self.barrier()

    def require(self, backend: str | Options) -> None:
        """Raises UnsupportedError if the group cannot use it."""
        one = torch.ones(1, 1, device=self.device)
        overlap.explain("gemm_all_reduce", one, one, group=self.group, backend=backend)

    def available(self, names: tuple[str, ...] = NAMED) -> list[str | Options]:
        usable = []
        for backend in map(options_of, names):
            with suppress(overlap.UnsupportedError):
                self.require(backend)
                usable.append(backend)
        return usable

    def seed(self, *parts: object) -> int:
        return zlib.crc32(repr((self.backend, *parts)).encode())

    def trial(
        self, operation: str, sizes: tuple[int, int, int] = SMALL, group: Any = None, **axes: str
    ) -> Trial:
        """By default on small integers, which are new each time and give exact results."""
        self._trials += 1
        case = Case(operation, f"trial {self._trials}", **{"data": "integers", **axes})
        group = group or self.group
        return Trial(case, group, group.rank(), group.size(), self.device, sizes)

    def finish[Value](self, call: Callable[[], Value], group: Any = None) -> Value:
        result = call()
        overlap.synchronize(group or self.group)
        return result

    def check(
        self,
        operation: str,
        sizes: tuple[int, int, int] = SMALL,
        backend: str | Options | None = None,
        group: Any = None,
        **axes: str,
    ) -> None:
        trial = self.trial(operation, sizes, group, **axes)
        trial.verify(self.finish(trial.caller(backend or self.backend), group), "")
