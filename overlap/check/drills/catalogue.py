"""Lists the drills, with the backends and machines that each applies to."""

from collections.abc import Callable
from typing import NamedTuple

from overlap.check.stage import LINKED, Stage

# Every rank runs it. It may return something for the report.
Drill = Callable[[Stage], str | None]


class DrillCase(NamedTuple):
    drill: Drill
    backend: str
    gpu: bool
    ranks: int
    own_group: bool

    @property
    def name(self) -> str:
        return f"fault-{self.drill.__name__}-{self.backend}"


_CASES: list[DrillCase] = []


def drill(
    *backends: str, gpu: bool = False, ranks: int = 2, own_group: bool = False
) -> Callable[[Drill], Drill]:
    """NCCL is slow to start, so backends that use it share a group unless `own_group` is set."""

    def register(function: Drill) -> Drill:
        _CASES.extend(
            DrillCase(function, backend, gpu, ranks, own_group or backend.startswith(LINKED))
            for backend in backends
        )
        return function

    return register


def all_drills(on_gpu: bool, ranks: int) -> list[DrillCase]:
    return [case for case in _CASES if case.ranks <= ranks and (on_gpu or not case.gpu)]
