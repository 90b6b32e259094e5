"""What "ring" and "fused" share: the link, and the running of plans on it."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from overlap import _C
from overlap.backends.base import Backend, Call, Result, Shard, Task
from overlap.comm.link import link_of
from overlap.comm.operation import Operation
from overlap.comm.team import Team
from overlap.comm.topology import mapping_refusal, places
from overlap.matmul.operand import Operand, block_scales
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder, Program, Tensors, layouts
from overlap.plan.recording import run_beside, run_task
from overlap.problem import Problem

# The exchanges, and the outputs that the schedule spoils after a fault.
Plan = tuple[list[_C.Exchange], Sequence[Matrix | None]]


class LinkedBackend[Settings: Hashable](Backend[Settings]):
    def __init__(self, team: Team, device: torch.device) -> None:
        super().__init__(team, device)
        self._link = link_of(team, device)
        self._beside = _C.CallbackWork(run_task)

    @staticmethod
    def refusal(team: Team, device: torch.device) -> str | None:
        return mapping_refusal(places(team, device))

    @abstractmethod
    def plan_gather(
        self, builder: Builder, problem: Problem, options: Settings, outers: Sequence[int]
    ) -> Plan: ...

    @abstractmethod
    def plan_reduction(self, builder: Builder, problem: Problem, options: Settings) -> Plan: ...

    @abstractmethod
    def plan_bulk_gather(
        self, builder: Builder, outers: Sequence[int], beside: _C.Work
    ) -> Plan: ...

    @abstractmethod
    def plan_bulk_scatter(self, builder: Builder, beside: _C.Work) -> Plan: ...

    @abstractmethod
    def plan_amax(self, builder: Builder) -> Plan: ...

    def run(self, call: Call, options: Settings) -> Result:
        return self.run_with_cargo(call, options, ())

    def run_with_cargo(self, call: Call, options: Settings, cargo: Sequence[Shard]) -> Result:
        problem, size = call.problem, self.team.size
        rows = problem.out_rows(size)
        outputs = [self.empty(rows, width, problem.out_dtype) for width in problem.widths]
        gathered = self._empty_gathered(call) if call.return_gathered else None
        tensors: list[Tensor | None] = [*call.a, *(gathered or (None,) * 3)]
        for out, weight, bias in zip(outputs, call.weights, call.biases, strict=True):
            tensors += (out, *weight, bias)
        wholes, outers = self._load(cargo, tensors) if cargo else ([], ())

        def plan(builder: Builder) -> Plan:
            if problem.operation is Operation.ALL_GATHER:
                return self.plan_gather(builder, problem, options, outers)
            return self.plan_reduction(builder, problem, options)

        self._run((problem, options, outers), tensors, plan)
        if gathered and gathered.scales is None:
            gathered = gathered._replace(scales=call.a.scales)
        return Result(outputs, gathered, wholes)

    def gather_beside(self, shards: Sequence[Shard], task: Task) -> list[Tensor]:
        tensors: list[Tensor | None] = []
        wholes, outers = self._load(shards, tensors)
        plan = partial(self.plan_bulk_gather, outers=outers, beside=self._beside)
        self._run_beside(task, (Operation.BULK_GATHER, outers), tensors, plan)
        return wholes

    def scatter_beside(self, summand: Tensor, task: Task) -> Tensor:
        out = self.empty(len(summand) // self.team.size, summand.shape[1], summand.dtype)
        plan = partial(self.plan_bulk_scatter, beside=self._beside)
        self._run_beside(task, Operation.BULK_SCATTER, (summand, out), plan)
        return out

    def share_amax(self, amax: Tensor) -> Tensor:
        amaxes = torch.empty(self.team.size, dtype=amax.dtype, device=self.device)
        self._run(Operation.SHARE_AMAX, (amax, amaxes), self.plan_amax)
        return amaxes

    def _load(
        self, shards: Sequence[Shard], tensors: list[Tensor | None]
    ) -> tuple[list[Tensor], tuple[int, ...]]:
        """Adds each shard and its empty whole to a plan's tensors."""
        wholes = [self.empty_whole(shard.rows) for shard in shards]
        for shard, whole in zip(shards, wholes, strict=True):
            tensors += (shard.rows, whole)
        return wholes, tuple(shard.outer for shard in shards)

    def _run_beside(
        self, task: Task, key: Hashable, tensors: Tensors, plan: Callable[[Builder], Plan]
    ) -> None:
        run_beside(task, partial(self._run, key, tensors, plan))

    def _run(self, key: Hashable, tensors: Tensors, plan: Callable[[Builder], Plan]) -> None:
        link = self._link

        def build() -> Program:
            builder = Builder(self.device, tensors)
            exchanges, outputs = plan(builder)
            spans = [(output.address, output.nbytes) for output in outputs if output]
            return builder.finish(_C.Schedule(link.transport, exchanges, spans))

        link.plans.get((type(self), key, layouts(tensors)), build)(tensors)
        link.note_use()
        if self.device.type == "cpu":
            link.raise_fault()

    def _empty_gathered(self, call: Call) -> Operand[Tensor]:
        rows, values = call.problem.rows * self.team.size, call.a.values
        scales = None
        if (blocks := block_scales(call.a)) is not None:
            scales = self.empty(rows, blocks.shape[1], blocks.dtype)
        elif call.problem.own_scales:
            scales = self.empty(rows, 1, torch.float32)
        return Operand(self.empty(rows, values.shape[1], values.dtype), scales)
