"""Runs cases on every rank, and agrees on how each ended."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

import overlap
from overlap.check.cases import Case, CastCase
from overlap.check.casts import check_cast
from overlap.check.gradients import GradientTrial
from overlap.check.trial import Trial
from overlap.check.verdict import Mismatch
from overlap.formats import as_bytes
from overlap.workers import World, captured, watch


class Outcome(NamedTuple):
    name: str
    status: str  # "passed", "failed" or "skipped"
    detail: str = ""
    seconds: float = 0


class _Skip(Exception):
    pass


def _replayed(trial: Trial) -> Any:
    """Captured on zeros and replayed on the real inputs, so that stale data cannot pass."""
    call, inputs = trial.caller(trial.case.options), [as_bytes(each) for each in trial.inputs()]
    originals = [each.clone() for each in inputs]
    for each in inputs:
        each.zero_()
    call()
    graph, result = captured(call)
    graph.replay()
    for each, original in zip(inputs, originals, strict=True):
        each.copy_(original)
    graph.replay()
    call()  # Eager calls and replays share the flags.
    return result, graph


class Runner:
    def __init__(self, world: World, required: Collection[str], timeout: float) -> None:
        self._world, self._required, self._timeout = world, required, timeout
        self._groups: dict[str, Any] = {"world": dist.group.WORLD}
        self._groups["alone"], _ = dist.new_subgroups(1)
        if world.size > 2:
            # Leaves out rank 1, so that group ranks and global ranks differ.
            members = [0, *range(2, world.size)]
            subgroup = dist.new_group(members)
            self._groups["subgroup"] = subgroup if world.rank in members else None
        for group in self._own_groups():
            overlap.configure(group, timeout=timeout)

    def _own_groups(self) -> list[Any]:
        return [group for group in self._groups.values() if group is not None]

    def run(self, cases: Sequence[Case | CastCase]) -> Iterator[Outcome]:
        world = self._world
        collective = [c for c in cases if isinstance(c, Case) and c.operation != "gemm"]
        local = [c for c in cases if not isinstance(c, Case) or c.operation == "gemm"]
        # Ranks split these, and so compile different kernels into their common cache.
        share = [self._attempt(case) for case in local[world.rank :: world.size]]
        watch(600, "waiting for the others' local cases")
        for outcomes in world.gather(share):
            yield from outcomes
        for case in collective:
            yield self._agree(self._attempt(case))
        for group in self._own_groups():
            overlap.close(group)

    def _attempt(self, case: Case | CastCase) -> Outcome:
        watch(2 * self._timeout + 10, case.name)
        start = time.monotonic()
        return self._outcome(case)._replace(seconds=round(time.monotonic() - start, 3))

    def _outcome(self, case: Case | CastCase) -> Outcome:
        try:
            if isinstance(case, CastCase):
                check_cast(case, self._world.device)
            elif (group := self._groups[case.group]) is not None:
                self._try(case, group)
        except _Skip as skip:
            required = isinstance(case, Case) and case.backend.partition("_")[0] in self._required
            return Outcome(case.name, "failed" if required else "skipped", str(skip))
        except Mismatch as error:
            return Outcome(case.name, "failed", f"on rank {self._world.rank}, {error}")
        except Exception as error:
            detail = f"rank {self._world.rank} raised {type(error).__name__}: {error}"
            return Outcome(case.name, "failed", detail)
        return Outcome(case.name, "passed")

    def _try(self, case: Case, group: Any) -> None:
        kind = Trial if case.gradients == "forward" else GradientTrial
        trial = kind(case, group, group.rank(), group.size(), self._world.device)
        try:
            kernel = trial.explain(case.options).kernel
        except overlap.UnsupportedError as refusal:
            raise _Skip(refusal) from refusal
        result, _graph = (
            _replayed(trial) if case.mode == "graph" else (trial.caller(case.options)(), None)
        )
        overlap.synchronize(group)
        trial.verify(result, kernel)

    def _agree(self, own: Outcome) -> Outcome:
        if not self._world.any(own.status != "passed"):
            return own
        outcomes = self._world.gather(own)
        if any("PeerError" in outcome.detail for outcome in outcomes):
            for group in self._own_groups():
                overlap.close(group)
        # A PeerError is usually another rank's view of the real cause.
        order = {"failed": 0, "skipped": 1, "passed": 2}
        return min(outcomes, key=lambda each: (order[each.status], "PeerError" in each.detail))
