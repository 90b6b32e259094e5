"""The "fused" backend: one persistent GEMM on the ring's buffers and flags."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from overlap import _C
from overlap.backends.base import Call, Result, Shard, Task
from overlap.backends.cost import Method, bulk_transport, machine_of, method_for, whole_route
from overlap.backends.fused_steps import Gemm, Send, Total, room_on
from overlap.backends.linked import LinkedBackend, Plan
from overlap.backends.ring import RingBackend
from overlap.backends.slots import AmaxGather, BulkGather, BulkScatter, Gather, Part, Reduction
from overlap.comm.operation import Operation
from overlap.comm.team import Team
from overlap.comm.topology import places
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand
from overlap.matmul.planner import Planner
from overlap.matmul.route import Route
from overlap.options import Fused, Ring
from overlap.plan.matrix import ALIGNMENT, Matrix
from overlap.plan.program import Builder, is_capturing
from overlap.problem import Problem

if TYPE_CHECKING:
    from overlap.backends.fused_launch import Launcher

_Kind = _C.ExchangeKind


def _sends(parts: Sequence[Part]) -> list[Send]:
    return [Send(part.shard, part.offset) for part in parts]


class FusedBackend(LinkedBackend[Fused | Method]):
    def __init__(self, team: Team, device: torch.device) -> None:
        super().__init__(team, device)
        self._ring, self._machine = RingBackend(team, device), machine_of(team, device)
        gpus = [place.gpu for place in places(team, device)]
        self._sharers = Counter(gpus)[gpus[team.rank]]

    @staticmethod
    def refusal(team: Team, device: torch.device) -> str | None:
        able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
        if not all(team.exchange("looking for GPUs with TMA", able)):
            return "it needs GPUs of compute capability 9 or 10, such as an H100 or a B200"
        return LinkedBackend.refusal(team, device)

    route = staticmethod(whole_route)

    def _route(self, problem: Problem) -> Route:
        return whole_route(problem, self.team.size, self.device)

    def run_with_cargo(self, call: Call, options: Fused | Method, cargo: Sequence[Shard]) -> Result:
        assert isinstance(options, Fused)
        method = method_for(call.problem, self._route(call.problem), self._machine, options)
        # A graph may start a waiting GEMM before the copies that it waits for.
        if method.transport == "copies" and (not method.persistent or is_capturing(self.device)):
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

    def _launcher(
        self, signature: int, route: Route | None = None, method: Method | None = None
    ) -> "Launcher":
        from overlap.backends.fused_launch import Launcher  # Triton is slow to import.

        copies = method is not None and method.transport == "copies"
        room = room_on(self.device, self._sharers, leave_for_copies=copies)
        tile = method.tile if method else "auto"
        return Launcher(self.device, room, self._link, signature, route, tile)

    def _exchange(
        self,
        signature: int,
        works: Sequence[_C.Work],
        kind: _C.ExchangeKind = _Kind.DIRECT,
        messages: Sequence[Sequence[_C.Piece]] = (),
        afterwards: Sequence[_C.Work] = (),
    ) -> _C.Exchange:
        nothing: list[list[_C.Work]] = [[]] * (self.team.size - 1)
        messages = messages or [[]] * self.team.size
        return _C.Exchange(kind, signature, 1, [], [works, *nothing], messages, afterwards)

    def _gathering(
        self,
        launcher: "Launcher",
        signature: int,
        transport: str,
        parts: Sequence[Part],
        gemms: Sequence[Gemm] = (),
        around: tuple[Sequence[_C.Work], Sequence[_C.Work]] = ((), ()),
    ) -> _C.Exchange:
        sends = _sends(parts) if transport == "kernel" else ()
        works = [*around[0], *launcher.works(sends, gemms, parts), *around[1]]
        if sends:
            return self._exchange(signature, works)
        return self._exchange(signature, works, _Kind.GATED, self._ring.messages(parts))

    def plan_gather(
        self, builder: Builder, problem: Problem, options: Fused | Method, outers: Sequence[int]
    ) -> Plan:
        assert isinstance(options, Method)
        gather, route = Gather(self._link, builder, problem, outers), self._route(problem)
        planner, launcher = (
            Planner(builder, route),
            self._launcher(gather.signature, route, options),
        )
        if not options.persistent:
            return self._plan_gather_first(builder, gather, planner, launcher)
        run, scales_offset = (
            problem.rows // problem.outer,
            gather.scales.offset if gather.scales else 0,
        )
        gemms = [
            Gemm(True, gather.own, b, out._replace(rows=run), problem.outer, bias, scales_offset)
            # The first product is the one that hides the transfer.
            for out, weight, bias in sorted(gather.targets, key=lambda each: -each.out.cols)
            for b in [planner.prepare_for_tma(weight)]
        ]
        first, parts = planner.engine.collect(), list(gather.parts)
        if problem.own_scales and (column := parts[1].whole):
            # Each rank's one scale is returned once for each of its rows.
            by_rank, size = builder.scratch(column.dtype, self.team.size, 1), self.team.size
            parts[1] = parts[1]._replace(whole=by_rank, outer=1)
            for rank in range(size):
                repeated = by_rank.take_rows(rank, problem.rows)._replace(row_stride=0)
                planner.copy(column.take_rows(rank * run, run, problem.outer, size * run), repeated)
        around = (first, planner.engine.collect())
        return [
            self._gathering(launcher, gather.signature, options.transport, parts, gemms, around)
        ], []

    def _plan_gather_first(
        self, builder: Builder, gather: Gather, planner: Planner, launcher: "Launcher"
    ) -> Plan:
        def whole(part: Part) -> Matrix:
            shard = part.shard
            return part.whole or builder.scratch(
                shard.dtype, shard.rows * self.team.size, shard.cols
            )

        needed = [p._replace(whole=whole(p)) for p in (gather.values, gather.scales) if p]
        values, *scales = (whole(part) for part in needed)
        a = planner.prepare(Operand(values, scales[0] if scales else gather.own.scales))
        for out, weight, bias in gather.targets:
            planner.multiply(out, a, planner.prepare(weight), Epilogue(bias))
        parts = needed + gather.cargo
        works = launcher.works(_sends(parts), parts=parts) + planner.engine.collect()
        return [self._exchange(gather.signature, works)], []

    def plan_reduction(self, builder: Builder, problem: Problem, options: Fused | Method) -> Plan:
        assert isinstance(options, Method)
        reduction, route = Reduction(self._link, builder, problem), self._route(problem)
        out, signature = reduction.out, reduction.signature
        planner, launcher = Planner(builder, route), self._launcher(signature, route, options)
        scatters = problem.operation is Operation.REDUCE_SCATTER
        own = out if scatters else builder.scratch(out.dtype, reduction.rows, out.cols)
        if options.persistent:
            exchange = self._scatter(builder, problem, reduction, own, planner, launcher, options)
        else:
            partial = self._partial_by_rank(builder, problem, reduction, planner)
            shares = [partial.take_rows(rank * own.rows, own.rows) for rank in (0, self.team.rank)]
            total = Total(own, shares[1], reduction.bias)
            works = launcher.works([Send(shares[0], scatters=True)], total=total)
            exchange = self._exchange(signature, planner.engine.collect() + works)
        if scatters:
            return [exchange], []
        return [
            exchange,
            self._gathering(launcher, signature, options.transport, [Part(own, out)]),
        ], []

    def _partial_by_rank(
        self, builder: Builder, problem: Problem, reduction: Reduction, planner: Planner
    ) -> Matrix:
        """This rank's whole product, with each rank's rows together."""
        size, rows, out = self.team.size, reduction.rows, reduction.out
        partial = builder.scratch(out.dtype, size * rows, out.cols)
        a, b = planner.prepare(reduction.a), planner.prepare(reduction.weight)
        planner.multiply(partial._replace(rows=problem.rows), a, b, Epilogue())
        if problem.outer == 1:
            return partial
        by_rank, run = builder.scratch(out.dtype, size * rows, out.cols), rows // problem.outer
        for rank in range(size):
            runs = partial.take_rows(rank * run, run, problem.outer, size * run)
            planner.copy(by_rank.take_rows(rank * rows, rows), runs)
        return by_rank

    def _scatter(
        self,
        builder: Builder,
        problem: Problem,
        reduction: Reduction,
        own: Matrix,
        planner: Planner,
        launcher: "Launcher",
        method: Method,
    ) -> _C.Exchange:
        link, size, run = self._link, self.team.size, own.rows // problem.outer
        a, b = planner.prepare_for_tma(reduction.a), planner.prepare_for_tma(reduction.weight)
        if not a.values.row_major and run * a.values.dtype.itemsize % ALIGNMENT:
            a = a._replace(values=planner.packed(a.values))  # A tile must start on 16 bytes.
        first, total = planner.engine.collect(), Total(own, link.in_slot(0, own), reduction.bias)
        if method.transport == "kernel":
            gemm = Gemm(False, a, b, own._replace(rows=run), problem.outer, direct=True)
            return self._exchange(
                reduction.signature, first + launcher.works((), [gemm], (), total)
            )
        staged = builder.scratch(own.dtype, (size - 1) * own.rows, own.cols)
        gemm = Gemm(False, a, b, staged._replace(rows=run), problem.outer)
        chunks = [staged.take_rows(turn * own.rows, own.rows) for turn in range(size - 1)]
        messages = [[], *([link.piece(step, chunk)] for step, chunk in enumerate(chunks, 1))]
        works, summing = launcher.works(gemms=[gemm], closes=False), launcher.works(total=total)
        exchange = self._exchange(
            reduction.signature, first + works, _Kind.COUNTED, messages, summing
        )
        exchange.count = launcher.signals_per_chunk(gemm)
        return exchange

    def plan_bulk_gather(self, builder: Builder, outers: Sequence[int], beside: _C.Work) -> Plan:
        gather = BulkGather(self._link, builder, outers)
        launcher, parts = self._launcher(gather.signature), gather.parts
        works = [*launcher.works(_sends(parts), closes=False), beside, *launcher.works(parts=parts)]
        return [self._exchange(gather.signature, works)], []

    def plan_bulk_scatter(self, builder: Builder, beside: _C.Work) -> Plan:
        scatter = BulkScatter(self._link, builder)
        launcher, out = self._launcher(scatter.signature), scatter.out
        first, own = (
            scatter.summand.take_rows(r * out.rows, out.rows) for r in (0, self.team.rank)
        )
        sending = launcher.works([Send(first, scatters=True)], closes=False)
        works = [*sending, beside, *launcher.works(total=Total(out, own))]
        return [self._exchange(scatter.signature, works)], []

    def plan_amax(self, builder: Builder) -> Plan:
        gather = AmaxGather(self._link, builder)
        launcher = self._launcher(gather.signature)
        return [self._gathering(launcher, gather.signature, "kernel", [gather.part])], []
