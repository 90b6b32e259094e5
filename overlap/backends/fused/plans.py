"""Plans the exchanges of the "fused" backend."""

from collections.abc import Sequence

from overlap import _C
from overlap.backends.cost import Form, Method
from overlap.backends.fused.launch import Launcher
from overlap.backends.fused.steps import Gemm, Room, Send, Total
from overlap.backends.slots import BulkScatter, Gather, Part, Reduction, messages_of
from overlap.comm.link import Link
from overlap.comm.operation import Operation
from overlap.layouts import ALIGNMENT
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand
from overlap.matmul.planner import Planner
from overlap.matmul.route import Route
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder
from overlap.problem import Problem

Works = Sequence[_C.Work]


def _sends(parts: Sequence[Part]) -> list[Send]:
    return [Send(part.shard, part.offset) for part in parts]


class Fusion:
    """For one call. `route` is None if it multiplies nothing."""

    def __init__(
        self,
        link: Link,
        builder: Builder,
        room: Room,
        signature: int,
        route: Route | None,
        method: Method,
    ) -> None:
        self._link, self._builder, self._scratch = link, builder, builder.scratch
        self._rank, self._size = link.team.rank, link.team.size
        self._signature, self._route, self._method = signature, route, method
        self._launcher = Launcher(link.device, room, link, signature, route, method.tile)

    def _planner(self) -> Planner:
        assert self._route is not None
        return Planner(self._builder, self._route)

    def _exchange(
        self,
        works: Works,
        kind: _C.ExchangeKind = _C.ExchangeKind.DIRECT,
        messages: Sequence[Sequence[_C.Piece]] = (),
        afterwards: Works = (),
    ) -> _C.Exchange:
        chunks, messages = [works, *[()] * (self._size - 1)], messages or [()] * self._size
        return _C.Exchange(kind, self._signature, 1, [], chunks, messages, afterwards)

    def sending(self, parts: Sequence[Part]) -> list[_C.Work]:
        return self._launcher.works(_sends(parts), closes=False)

    def gather(
        self,
        parts: Sequence[Part],
        gemms: Sequence[Gemm] = (),
        before: Works = (),
        after: Works = (),
    ) -> _C.Exchange:
        sends = _sends(parts) if self._method.transport == "kernel" else ()
        works = [*before, *self._launcher.works(sends, gemms, parts), *after]
        if sends:
            return self._exchange(works)
        return self._exchange(works, _C.ExchangeKind.GATED, messages_of(self._link, parts))

    def gather_beside(self, parts: Sequence[Part], beside: _C.Work) -> _C.Exchange:
        return self._exchange([*self.sending(parts), beside, *self._launcher.works(parts=parts)])

    def gather_and_multiply(self, problem: Problem, gather: Gather) -> _C.Exchange:
        planner, size, runs = self._planner(), self._size, problem.outer
        run, scales_offset = problem.rows // runs, gather.scales.offset if gather.scales else 0
        gemms = []
        # The first product is the one that hides the transfer.
        for out, weight, bias in sorted(gather.targets, key=lambda target: -target.out.cols):
            b, one_run = planner.prepare_for_tma(weight), out._replace(rows=run)
            gemms.append(Gemm(True, gather.own, b, one_run, runs, bias, scales_offset))
        before, parts = planner.engine.collect(), list(gather.parts)
        if problem.own_scales and (column := parts[1].whole):
            # Each rank's one scale is returned once for each of its rows.
            by_rank = self._scratch(column.dtype, size, 1)
            parts[1] = parts[1]._replace(whole=by_rank, outer=1)
            for rank in range(size):
                repeated = by_rank.take_rows(rank, problem.rows)._replace(row_stride=0)
                planner.copy(column.take_rows(rank * run, run, runs, size * run), repeated)
        return self.gather(parts, gemms, before, planner.engine.collect())

    def gather_then_multiply(self, gather: Gather) -> _C.Exchange:
        planner, parts, wholes = self._planner(), [], []
        for part in filter(None, (gather.values, gather.scales)):
            shard = part.shard
            whole = part.whole or self._scratch(shard.dtype, shard.rows * self._size, shard.cols)
            parts.append(part._replace(whole=whole))
            wholes.append(whole)
        a = planner.prepare(Operand(wholes[0], wholes[1] if gather.scales else gather.own.scales))
        for out, weight, bias in gather.targets:
            planner.multiply(out, a, planner.prepare(weight), Epilogue(bias))
        return self.gather(parts + gather.cargo, after=planner.engine.collect())

    def reduce(self, problem: Problem, reduction: Reduction) -> list[_C.Exchange]:
        persistent, out = self._method.form is Form.PERSISTENT, reduction.out
        scatter = self._multiply_and_scatter if persistent else self._multiply_then_scatter
        if problem.operation is Operation.REDUCE_SCATTER:
            return [scatter(problem, reduction, out)]
        own = self._scratch(out.dtype, reduction.rows, out.cols)
        return [scatter(problem, reduction, own), self.gather([Part(own, out)])]

    def _shares(self, by_rank: Matrix, out: Matrix, bias: Matrix | None) -> tuple[Send, Total]:
        first, own = (by_rank.take_rows(rank * out.rows, out.rows) for rank in (0, self._rank))
        return Send(first, scatters=True), Total(out, own, bias)

    def scatter_beside(self, scatter: BulkScatter, beside: _C.Work) -> _C.Exchange:
        send, total = self._shares(scatter.summand, scatter.out, None)
        works = self._launcher.works
        return self._exchange([*works([send], closes=False), beside, *works(total=total)])

    def _multiply_then_scatter(
        self, problem: Problem, reduction: Reduction, out: Matrix
    ) -> _C.Exchange:
        planner, size, runs = self._planner(), self._size, problem.outer
        by_rank = partial = self._scratch(out.dtype, size * out.rows, out.cols)
        a, b = planner.prepare(reduction.a), planner.prepare(reduction.weight)
        planner.multiply(partial._replace(rows=problem.rows), a, b, Epilogue())
        if runs > 1:
            by_rank, run = self._scratch(out.dtype, size * out.rows, out.cols), out.rows // runs
            for rank in range(size):
                theirs = partial.take_rows(rank * run, run, runs, size * run)
                planner.copy(by_rank.take_rows(rank * out.rows, out.rows), theirs)
        send, total = self._shares(by_rank, out, reduction.bias)
        return self._exchange(planner.engine.collect() + self._launcher.works([send], total=total))

    def _multiply_and_scatter(
        self, problem: Problem, reduction: Reduction, out: Matrix
    ) -> _C.Exchange:
        link, planner, works = self._link, self._planner(), self._launcher.works
        run, runs = out.rows // problem.outer, problem.outer
        a, b = planner.prepare_for_tma(reduction.a), planner.prepare_for_tma(reduction.weight)
        if not a.values.row_major and run * a.values.dtype.itemsize % ALIGNMENT:
            a = a._replace(values=planner.packed(a.values))  # A tile must start on 16 bytes.
        before, total = planner.engine.collect(), Total(out, link.in_slot(0, out), reduction.bias)
        if self._method.transport == "kernel":
            gemm = Gemm(False, a, b, out._replace(rows=run), runs, direct=True)
            return self._exchange(before + works(gemms=[gemm], total=total))
        staged = self._scratch(out.dtype, (self._size - 1) * out.rows, out.cols)
        gemm = Gemm(False, a, b, staged._replace(rows=run), runs)
        chunks = [staged.take_rows(turn * out.rows, out.rows) for turn in range(self._size - 1)]
        messages = [[], *([link.piece(step, chunk)] for step, chunk in enumerate(chunks, 1))]
        multiplying, summing = before + works(gemms=[gemm], closes=False), works(total=total)
        exchange = self._exchange(multiplying, _C.ExchangeKind.COUNTED, messages, summing)
        exchange.count = self._launcher.signals_per_chunk(gemm)
        return exchange
