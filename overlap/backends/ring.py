"""The "ring" backend: plans each chunk's works and messages for the schedule in the extension."""

from collections.abc import Sequence

from overlap import _C
from overlap.backends.linked import LinkedBackend, Plan
from overlap.backends.slots import (
    AmaxGather,
    BulkGather,
    BulkScatter,
    Gather,
    Part,
    Reduction,
    messages_of,
)
from overlap.comm.operation import Operation
from overlap.matmul.engine import Engine, Epilogue
from overlap.matmul.operand import Operand, take_rows
from overlap.matmul.planner import Planner, engine_for
from overlap.options import Ring
from overlap.plan.matrix import ABSOLUTE, Matrix
from overlap.plan.program import Builder
from overlap.problem import Problem

_GATHER, _SCATTER = _C.ExchangeKind.GATHER, _C.ExchangeKind.SCATTER


class RingBackend(LinkedBackend[Ring]):
    def _rows_of(self, step: int, rows: int, outer: int) -> tuple[int, int, int, int]:
        """Where the shard of `step` lies in a whole, as Matrix.take_rows wants it."""
        size, run = self.team.size, rows // outer
        return (self.team.rank + step) % size * run, run, outer, size * run

    def _unload(self, engine: Engine, step: int, parts: Sequence[Part]) -> None:
        for shard, whole, outer, offset in parts:
            if whole and shard.nbytes:
                rows = whole.take_rows(*self._rows_of(step, shard.rows, outer))
                engine.convert(rows, self._link.in_slot(step, shard, offset) if step else shard)

    def plan_gather(
        self, builder: Builder, problem: Problem, options: Ring, outers: Sequence[int]
    ) -> Plan:
        gather = Gather(self._link, builder, problem, outers)
        return self.gather_in_chunks(builder, problem, gather, options.streams)

    def gather_in_chunks(
        self,
        builder: Builder,
        problem: Problem,
        gather: Gather,
        lanes: int,
        sending: Sequence[_C.Work] = (),
    ) -> Plan:
        """`sending` takes the place of the copy engines."""
        link, size, own, scales = self._link, self.team.size, gather.own, gather.scales
        planner = Planner(builder, self.route(problem, size, self.device))
        products = [(o, planner.prepare(weight), Epilogue(b)) for o, weight, b in gather.targets]
        prologue, chunks = [*sending, *planner.engine.collect()], []
        for step in range(size):
            shard, rows = own, self._rows_of(step, problem.rows, problem.outer)
            if step:
                theirs = link.in_slot(step, scales.shard, scales.offset) if scales else own.scales
                shard = Operand(link.in_slot(step, own.values), theirs)
            with builder.lane(step % lanes):
                prepared = planner.prepare(shard)
                for out, weight, epilogue in products:
                    planner.multiply(out.take_rows(*rows), prepared, weight, epilogue)
            if problem.own_scales and scales and scales.whole and shard.scales:
                repeated = shard.scales._replace(rows=problem.rows, row_stride=0)
                planner.copy(scales.whole.take_rows(*rows), repeated)
                self._unload(planner.engine, step, [gather.values, *gather.cargo])
            else:
                self._unload(planner.engine, step, gather.parts)
            chunks.append(planner.engine.collect())
        kind, messages = (
            _C.ExchangeKind.PUSHED if sending else _GATHER,
            messages_of(self._link, gather.parts),
        )
        exchange = _C.Exchange(kind, gather.signature, lanes, prologue, chunks, messages, [])
        outputs = [out for out, _, _ in products]
        return [exchange], [*outputs, *(part.whole for part in gather.parts)]

    def plan_reduction(
        self, builder: Builder, problem: Problem, options: Ring, direct: bool = False
    ) -> Plan:
        """With `direct`, each GEMM stores its chunk in the peer's slot itself."""
        link, rank, size, lanes = self._link, self.team.rank, self.team.size, options.streams
        reduction = Reduction(link, builder, problem)
        out, signature = reduction.out, reduction.signature

        def span(owner: int) -> tuple[int, int]:
            """The first row and the row count of a rank. Only an all-reduce is ragged."""
            start = min(owner % size * reduction.rows, problem.rows)
            return start, min(reduction.rows, problem.rows - start)

        planner = Planner(builder, self.route(problem, size, self.device))
        weight = planner.prepare(reduction.weight)
        prologue = planner.engine.collect()
        chunks, messages, outer = [], [], problem.outer
        for step in range(size):
            start, count = span(rank - step)
            copied = step > 0 and not direct
            summand = Matrix.at(ABSOLUTE, link.destination(step), out.dtype, count, out.cols)
            summand = builder.scratch(out.dtype, count, out.cols) if copied else summand
            rows = (start // outer, count // outer, outer, problem.rows // outer)
            with builder.lane((step - 1) % size % lanes):
                chunk = planner.prepare(take_rows(reduction.a, *rows))
                planner.multiply(summand, chunk, weight, Epilogue())
            chunks.append(planner.engine.collect())
            messages.append([link.piece(step, summand)] if copied else [])
        scatters = problem.operation is Operation.REDUCE_SCATTER
        own = out if scatters else out.take_rows(*span(rank))
        if own.nbytes:
            planner.engine.combine(own, link.all_slots(own), Epilogue(reduction.bias))
        total = planner.engine.collect()
        exchanges = [_C.Exchange(_SCATTER, signature, lanes, prologue, chunks, messages, total)]
        if not scatters:
            chunks = [[]]
            for step in range(1, size):
                theirs = out.take_rows(*span(rank + step))
                planner.copy(theirs, link.in_slot(step, theirs))
                chunks.append(planner.engine.collect())
            messages = messages_of(self._link, [Part(own, None)])
            exchanges.append(_C.Exchange(_GATHER, signature, 1, [], chunks, messages, []))
        return exchanges, [out]

    def _bulk(
        self,
        signature: int,
        messages: list[list[_C.Piece]],
        beside: Sequence[_C.Work],
        afterwards: Sequence[_C.Work],
    ) -> list[_C.Exchange]:
        """A scatter enqueues every send before its own chunk and waits after it. With independent
        work as that chunk, it moves data in either direction, and overlaps on one hardware queue.
        """
        chunks = [beside, *[[]] * (self.team.size - 1)]
        return [_C.Exchange(_SCATTER, signature, 1, [], chunks, messages, afterwards)]

    def plan_bulk_gather(self, builder: Builder, outers: Sequence[int], beside: _C.Work) -> Plan:
        gather, engine = BulkGather(self._link, builder, outers), engine_for(builder)
        for step in range(self.team.size):
            self._unload(engine, step, gather.parts)
        messages, wholes = (
            messages_of(self._link, gather.parts),
            [part.whole for part in gather.parts],
        )
        return self._bulk(gather.signature, messages, [beside], engine.collect()), wholes

    def plan_bulk_scatter(self, builder: Builder, beside: _C.Work) -> Plan:
        link, rank, size, engine = self._link, self.team.rank, self.team.size, engine_for(builder)
        scatter = BulkScatter(link, builder)
        out, owners = scatter.out, [(rank - step) % size for step in range(size)]
        shares = [scatter.summand.take_rows(owner * out.rows, out.rows) for owner in owners]
        if out.nbytes:
            engine.convert(link.in_slot(0, out), shares[0])
            engine.combine(out, link.all_slots(out), Epilogue())
        messages = [[link.piece(step, share)] for step, share in enumerate(shares)]
        return self._bulk(scatter.signature, messages, [beside], engine.collect()), [out]

    def plan_amax(self, builder: Builder) -> Plan:
        link, engine = self._link, engine_for(builder)
        gather = AmaxGather(link, builder)
        amax, amaxes = gather.part.shard, gather.part.whole
        assert amaxes is not None
        engine.convert(link.in_slot(0, amax), amax)
        own = engine.collect()
        engine.convert(amaxes, link.all_slots(amax))  # In any order, so one copy does.
        return self._bulk(
            gather.signature, messages_of(self._link, [gather.part]), own, engine.collect()
        ), []
