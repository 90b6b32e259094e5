"""Runs cases on every rank, and agrees on how each ended."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

import overlap
from overlap.check.cases import Case, CastCase
from overlap.check.casts import check_cast
from overlap.check.drills import DrillCase
from overlap.check.gradients import GradientTrial
from overlap.check.soak import BATCH, MB, Soak
from overlap.check.stage import CalledOff, Stage, reserve_if_needed
from overlap.check.trial import Trial
from overlap.check.verdict import Mismatch
from overlap.formats import as_bytes
from overlap.workers import World, captured, watch

AnyCase = Case | CastCase | DrillCase
# For a case of many calls. The first may compile kernels, and CPU ranks may outnumber cores.
LONG_CASE_SECONDS = {"cuda": 60, "cpu": 600}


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
        if world.size > 2:
            reserve_if_needed(world, self._groups["subgroup"], 1024)

    def _own_groups(self) -> list[Any]:
        return [group for group in self._groups.values() if group is not None]

    def run(self, cases: Sequence[AnyCase]) -> Iterator[Outcome]:
        world = self._world
        matrix = [case for case in cases if not isinstance(case, DrillCase)]
        collective = [c for c in matrix if isinstance(c, Case) and c.operation != "gemm"]
        local = [c for c in matrix if not isinstance(c, Case) or c.operation == "gemm"]
        # Ranks split these, and so compile different kernels into their common cache.
        share = [self._attempt(case) for case in local[world.rank :: world.size]]
        watch(600, "waiting for the others' local cases")
        for outcomes in world.gather(share):
            yield from outcomes
        for case in collective:
            yield self._agree(self._attempt(case))
        yield from (self._drill(case) for case in cases if isinstance(case, DrillCase))
        for group in self._own_groups():
            overlap.close(group)

    def soak(self, calls: int, seed: int, shown: Callable[[Iterator[None], int], Any]) -> Outcome:
        """`shown` passes on that many steps."""

        def work() -> str:
            stage = Stage(self._world, dist.group.WORLD)
            for backend in self._required:
                stage.require(backend)
            soak = Soak(stage, calls, seed)
            for _ in shown(soak.steps(), soak.batches):
                self._watch_long("the soak")
            host, objects, descriptors, workspace, gpu = map(
                max, zip(*stage.gather(soak.growth), strict=True)
            )
            return (
                f"{soak.batches * BATCH} calls were right. Over the last four fifths, the most "
                f"that a rank gained was {host / MB:.1f} MB on the host, {gpu / MB:.1f} MB on the "
                f"GPU, {workspace} bytes of workspace, {objects} Python objects and "
                f"{descriptors} descriptors"
            )

        watch(600, "the start of the soak")
        return self._agree_on_stage(self._outcome(f"soak-seed_{seed}", "", work))

    def _watch_long(self, name: str) -> None:
        watch(2 * self._timeout + LONG_CASE_SECONDS[self._world.device.type], name)

    def _drill(self, case: DrillCase) -> Outcome:
        self._watch_long(case.name)
        timeout = timedelta(seconds=self._timeout)
        group: Any = dist.new_group(timeout=timeout) if case.own_group else dist.group.WORLD

        def work() -> str | None:
            stage = Stage(self._world, group, case.backend)
            if case.backend != "auto":
                try:
                    Stage(self._world, dist.group.WORLD).require(stage.backend)
                except overlap.UnsupportedError as refusal:
                    raise _Skip(refusal) from refusal
            return case.drill(stage)

        outcome = self._agree_on_stage(self._outcome(case.name, case.backend, work))
        if case.own_group:
            overlap.close(group)
            dist.destroy_process_group(group)
        return outcome

    def _attempt(self, case: Case | CastCase) -> Outcome:
        watch(2 * self._timeout + 10, case.name)
        if isinstance(case, CastCase):
            return self._outcome(case.name, "", partial(check_cast, case, self._world.device))
        if (group := self._groups[case.group]) is None:
            return Outcome(case.name, "passed")
        return self._outcome(case.name, case.backend, partial(self._try, case, group))

    def _outcome(self, name: str, backend: str, work: Callable[[], str | None]) -> Outcome:
        start, rank = time.monotonic(), self._world.rank
        try:
            status, detail = "passed", work() or ""
        except _Skip as skip:
            required = backend.partition("_")[0] in self._required
            status, detail = "failed" if required else "skipped", str(skip)
        except CalledOff:
            status, detail = "called off", ""
        except Mismatch as error:
            status, detail = "failed", f"on rank {rank}, {error}"
        except Exception as error:
            status, detail = "failed", f"rank {rank} raised {type(error).__name__}: {error}"
        return Outcome(name, status, detail, round(time.monotonic() - start, 3))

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
        return self._worst(own) if self._world.any(own.status != "passed") else own

    def _agree_on_stage(self, own: Outcome) -> Outcome:
        """A rank that was called off has already met the failing one, at a barrier."""
        return self._worst(own) if own.status == "called off" else self._agree(own)

    def _worst(self, own: Outcome) -> Outcome:
        outcomes = self._world.gather(own)
        if any("PeerError" in outcome.detail for outcome in outcomes):
            for group in self._own_groups():
                overlap.close(group)
        # A PeerError is usually another rank's view of the real cause.
        order = ("failed", "skipped", "called off", "passed")
        return min(outcomes, key=lambda o: (order.index(o.status), "raised PeerError" in o.detail))
