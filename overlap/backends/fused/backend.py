"""The "fused" backend: one persistent GEMM on the ring's buffers and flags."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from overlap import _C
from overlap.backends.base import Call, Result, Shard, Task
from overlap.backends.cost import Form, Method, bulk_transport, machine_of, method_for, whole_route
from overlap.backends.fused.steps import room_on
from overlap.backends.linked import LinkedBackend, Plan
from overlap.backends.ring import RingBackend
from overlap.backends.slots import AmaxGather, BulkGather, BulkScatter, Gather, Reduction
from overlap.comm.team import Team
from overlap.comm.topology import places
from overlap.formats import Format
from overlap.matmul import local
from overlap.matmul.operand import Operand
from overlap.matmul.route import Recipe
from overlap.options import Fused, Ring
from overlap.plan.program import Builder, is_capturing
from overlap.problem import Problem

if TYPE_CHECKING:
    from overlap.backends.fused.plans import Fusion

_PLAIN_EXCHANGE = Method("kernel", Form.WHOLE)


class FusedBackend(LinkedBackend[Fused | Method]):
    def __init__(self, team: Team, device: torch.device) -> None:
        super().__init__(team, device)
        self._ring, self._machine = RingBackend(team, device), machine_of(team, device)
        gpus = [place.gpu for place in places(team, device)]
        self._sharers = gpus.count(gpus[team.rank])
        # A capture may be the first to need cuBLASLt, which must not start up inside one.
        unit, plain = self.empty(8, 8, torch.bfloat16), Format(torch.bfloat16)
        local.multiply(Recipe(plain, plain), unit.clone(), Operand(unit), Operand(unit))

    @staticmethod
    def refusal(team: Team, device: torch.device) -> str | None:
        able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
        if not all(team.exchange("looking for GPUs with TMA", able)):
            return "it needs GPUs of compute capability 9 or 10, such as an H100 or a B200"
        return LinkedBackend.refusal(team, device)

    route = staticmethod(whole_route)

    def run_with_cargo(self, call: Call, options: Fused | Method, cargo: Sequence[Shard]) -> Result:
        assert isinstance(options, Fused)
        route = whole_route(call.problem, self.team.size, self.device)
        method = method_for(call.problem, route, self._machine, options)
        # A graph may start a waiting GEMM before the copies that it waits for.
        if method.transport == "copies" and (
            method.form is Form.CHUNKS or is_capturing(self.device)
        ):
            return self._ring.run_with_cargo(call, Ring(), cargo)
        return super().run_with_cargo(call, method, cargo)

    def gather_beside(self, shards: Sequence[Shard], task: Task) -> list[Tensor]:
        if bulk_transport(self._machine, sum(shard.rows.nbytes for shard in shards)) == "copies":
            return self._ring.gather_beside(shards, task)
        return super().gather_beside(shards, task)

    def scatter_beside(self, summand: Tensor, task: Task) -> Tensor:
        if bulk_transport(self._machine, summand.nbytes // self.team.size) == "copies":
            return self._ring.scatter_beside(summand, task)
        return super().scatter_beside(summand, task)

    def _fusion(
        self,
        builder: Builder,
        signature: int,
        problem: Problem | None = None,
        method: Method = _PLAIN_EXCHANGE,
    ) -> "Fusion":
        from overlap.backends.fused.plans import Fusion  # Triton is slow to import.

        room = room_on(self.device, self._sharers, leave_for_copies=method.transport == "copies")
        route = problem and whole_route(problem, self.team.size, self.device)
        return Fusion(self._link, builder, room, signature, route, method)

    def plan_gather(
        self, builder: Builder, problem: Problem, options: Fused | Method, outers: Sequence[int]
    ) -> Plan:
        assert isinstance(options, Method)
        gather = Gather(self._link, builder, problem, outers)
        fusion = self._fusion(builder, gather.signature, problem, options)
        if options.form is Form.CHUNKS:
            sending = fusion.sending(gather.parts)
            return self._ring.gather_in_chunks(builder, problem, gather, Ring().streams, sending)
        if options.form is Form.WHOLE:
            return [fusion.gather_then_multiply(gather)], []
        return [fusion.gather_and_multiply(problem, gather)], []

    def plan_reduction(self, builder: Builder, problem: Problem, options: Fused | Method) -> Plan:
        assert isinstance(options, Method)
        if options.form is Form.CHUNKS:
            return self._ring.plan_reduction(builder, problem, Ring(), direct=True)
        reduction = Reduction(self._link, builder, problem)
        fusion = self._fusion(builder, reduction.signature, problem, options)
        return fusion.reduce(problem, reduction), []

    def plan_bulk_gather(self, builder: Builder, outers: Sequence[int], beside: _C.Work) -> Plan:
        gather = BulkGather(self._link, builder, outers)
        return [self._fusion(builder, gather.signature).gather_beside(gather.parts, beside)], []

    def plan_bulk_scatter(self, builder: Builder, beside: _C.Work) -> Plan:
        scatter = BulkScatter(self._link, builder)
        return [self._fusion(builder, scatter.signature).scatter_beside(scatter, beside)], []

    def plan_amax(self, builder: Builder) -> Plan:
        gather = AmaxGather(self._link, builder)
        return [self._fusion(builder, gather.signature).gather([gather.part])], []
