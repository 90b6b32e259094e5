"""The "ring" backend: plans each chunk's works and messages for the schedule in the extension."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from overlap import _C
from overlap.backends import ring_bulk
from overlap.backends.base import Backend, Call, Result, Shard, Task
from overlap.backends.ring_bulk import Cargo, Plan
from overlap.comm.link import SLOT_ALIGNMENT, link_of
from overlap.comm.operation import Operation
from overlap.comm.team import Team
from overlap.comm.topology import mapping_refusal, places
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand, block_scales, next_operand, take_rows
from overlap.matmul.planner import Planner, engine_for
from overlap.options import Ring
from overlap.plan.matrix import Matrix, round_up
from overlap.plan.program import Builder, Program, Tensors, layouts
from overlap.problem import Problem

_GATHER, _SCATTER = _C.ExchangeKind.GATHER, _C.ExchangeKind.SCATTER


def _shared_terms(problem: Problem) -> Hashable:
    """What ranks must agree on. How each of them accumulates is its own affair."""
    return problem._replace(recipe=problem.recipe._replace(tf32=False, fast_accum=False))


class RingBackend(Backend[Ring]):
    def __init__(self, team: Team, device: torch.device) -> None:
        super().__init__(team, device)
        self._link = link_of(team, device)
        # Plans outlive a call's task. Holding only this list, they make no cycle through C++.
        tasks: list[Task] = []
        self._tasks, self._beside = tasks, _C.CallbackWork(lambda _: tasks[-1]())

    @staticmethod
    def refusal(team: Team, device: torch.device) -> str | None:
        return mapping_refusal(places(team, device))

    def run(self, call: Call, options: Ring) -> Result:
        return self.run_with_cargo(call, options, ())

    def run_with_cargo(self, call: Call, options: Ring, cargo: Sequence[Shard]) -> Result:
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
                return self._plan_gather(builder, problem, options.streams, outers)
            return self._plan_reduction(builder, problem, options.streams)

        self._run((problem, options, outers), tensors, plan)
        if gathered and gathered.scales is None:
            gathered = gathered._replace(scales=call.a.scales)
        return Result(outputs, gathered, wholes)

    def gather_beside(self, shards: Sequence[Shard], task: Task) -> list[Tensor]:
        tensors: list[Tensor | None] = []
        wholes, outers = self._load(shards, tensors)
        plan = partial(ring_bulk.plan_gather, self._link, outers=outers, beside=self._beside)
        self._run_beside(task, (Operation.BULK_GATHER, outers), tensors, plan)
        return wholes

    def scatter_beside(self, summand: Tensor, task: Task) -> Tensor:
        out = self.empty(len(summand) // self.team.size, summand.shape[1], summand.dtype)
        plan = partial(ring_bulk.plan_scatter, self._link, beside=self._beside)
        self._run_beside(task, Operation.BULK_SCATTER, (summand, out), plan)
        return out

    def _load(
        self, shards: Sequence[Shard], tensors: list[Tensor | None]
    ) -> tuple[list[Tensor], tuple[int, ...]]:
        """Adds each shard and its empty whole to a plan's tensors, as Cargo reads them."""
        wholes = [self.empty_whole(shard.rows) for shard in shards]
        for shard, whole in zip(shards, wholes, strict=True):
            tensors += (shard.rows, whole)
        return wholes, tuple(shard.outer for shard in shards)

    def _run_beside(
        self, task: Task, key: Hashable, tensors: Tensors, plan: Callable[[Builder], Plan]
    ) -> None:
        self._tasks.append(task)
        try:
            self._run(key, tensors, plan)
        finally:
            self._tasks.pop()

    def share_amax(self, amax: Tensor) -> Tensor:
        amaxes = torch.empty(self.team.size, dtype=amax.dtype, device=self.device)
        self._run(Operation.SHARE_AMAX, (amax, amaxes), self._plan_amax)
        return amaxes

    def _run(self, key: Hashable, tensors: Tensors, plan: Callable[[Builder], Plan]) -> None:
        link = self._link

        def build() -> Program:
            builder = Builder(self.device, tensors)
            exchanges, outputs = plan(builder)
            spans = [(output.address, output.nbytes) for output in outputs if output]
            return builder.finish(_C.Schedule(link.transport, exchanges, spans))

        link.plans.get((key, layouts(tensors)), build)(tensors)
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

    def _plan_gather(
        self, builder: Builder, problem: Problem, lanes: int, outers: Sequence[int]
    ) -> Plan:
        rank, size = self.team.rank, self.team.size
        own = next_operand(builder)
        gathered, gathered_scales, _ = builder.optional(), builder.optional(), builder.optional()
        # A shared per-tensor scale need not travel.
        sent_scales = own.scales if problem.own_scales else block_scales(own)
        scales_at = round_up(own.values.nbytes, SLOT_ALIGNMENT)
        listed = [
            (builder.matrix(), next_operand(builder), builder.optional()) for _ in problem.widths
        ]
        cargo_at = scales_at + (sent_scales.nbytes if sent_scales else 0)
        cargo = Cargo(self._link, builder, outers, cargo_at)
        self._link.reserve(cargo.end)

        planner = Planner(builder, self.route(problem, size, self.device))
        products = [(out, planner.prepare(weight), Epilogue(bias)) for out, weight, bias in listed]
        prologue = planner.engine.collect()
        run = problem.rows // problem.outer
        chunks, messages = [], []
        for step in range(size):
            shard = own
            if step:
                scales = (
                    self._link.in_slot(step, sent_scales, scales_at) if sent_scales else own.scales
                )
                shard = Operand(self._link.in_slot(step, own.values), scales)
            rows = ((rank + step) % size * run, run, problem.outer, size * run)
            with builder.lane(step % lanes):
                prepared = planner.prepare(shard)
                for out, weight, epilogue in products:
                    planner.multiply(out.take_rows(*rows), prepared, weight, epilogue)
            if gathered:
                planner.copy(gathered.take_rows(*rows), shard.values)
            if gathered_scales and shard.scales:
                repeated = shard.scales._replace(rows=problem.rows, row_stride=0)
                source = repeated if problem.own_scales else shard.scales
                planner.copy(gathered_scales.take_rows(*rows), source)
            cargo.unload(planner.engine, step)
            chunks.append(planner.engine.collect())
            messages.append([self._link.piece(step, own.values), *cargo.pieces(step)])
            if sent_scales:
                messages[step].append(self._link.piece(step, sent_scales, scales_at))
        signature = self._link.signature(problem.operation, (_shared_terms(problem), cargo.terms))
        exchange = _C.Exchange(_GATHER, signature, lanes, prologue, chunks, messages, [])
        outputs = [out for out, _, _ in products]
        return [exchange], [*outputs, gathered, gathered_scales, *cargo.wholes]

    def _plan_reduction(self, builder: Builder, problem: Problem, lanes: int) -> Plan:
        rank, size = self.team.rank, self.team.size
        a = next_operand(builder)
        for _ in Operand._fields:
            builder.optional()  # Nothing is gathered.
        out, weight, bias = builder.matrix(), next_operand(builder), builder.optional()
        most = problem.chunk_rows(size)
        self._link.reserve(most * out.cols * out.dtype.itemsize)

        def span(owner: int) -> tuple[int, int]:
            """The first row and the row count of a rank. Only an all-reduce is ragged."""
            start = min(owner % size * most, problem.rows)
            return start, min(most, problem.rows - start)

        planner = Planner(builder, self.route(problem, size, self.device))
        weight = planner.prepare(weight)
        prologue = planner.engine.collect()
        chunks, messages, outer = [], [], problem.outer
        for step in range(size):
            start, count = span(rank - step)
            if step:
                summand = builder.scratch(out.dtype, count, out.cols)
            else:
                summand = self._link.in_slot(0, out._replace(rows=count))
            chunk = take_rows(a, start // outer, count // outer, outer, problem.rows // outer)
            with builder.lane((step - 1) % size % lanes):
                planner.multiply(summand, planner.prepare(chunk), weight, Epilogue())
            chunks.append(planner.engine.collect())
            messages.append([self._link.piece(step, summand)])
        scatters = problem.operation is Operation.REDUCE_SCATTER
        own = out if scatters else out.take_rows(*span(rank))
        if own.nbytes:
            planner.engine.combine(own, self._link.all_slots(own), Epilogue(bias))
        signature = self._link.signature(problem.operation, _shared_terms(problem))
        total = planner.engine.collect()
        exchanges = [_C.Exchange(_SCATTER, signature, lanes, prologue, chunks, messages, total)]
        if not scatters:
            chunks = [[]]
            for step in range(1, size):
                theirs = out.take_rows(*span(rank + step))
                planner.copy(theirs, self._link.in_slot(step, theirs))
                chunks.append(planner.engine.collect())
            messages = [[self._link.piece(step, own)] for step in range(size)]
            exchanges.append(_C.Exchange(_GATHER, signature, 1, [], chunks, messages, []))
        return exchanges, [out]

    def _plan_amax(self, builder: Builder) -> Plan:
        size, engine = self.team.size, engine_for(builder)
        amax, amaxes = builder.matrix(), builder.matrix()
        self._link.reserve(amax.nbytes)
        engine.convert(self._link.in_slot(0, amax), amax)
        chunks: list[list[_C.Work]] = [engine.collect(), *[[]] * (size - 1)]
        engine.convert(Matrix.at(amaxes.base, 0, amax.dtype, size, 1), self._link.all_slots(amax))
        messages = [[self._link.piece(step, amax)] for step in range(size)]
        signature = self._link.signature(Operation.SHARE_AMAX, None)
        # A scatter waits for all of its messages at once.
        return [_C.Exchange(_SCATTER, signature, 1, [], chunks, messages, engine.collect())], []
