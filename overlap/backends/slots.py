"""What each kind of call puts where in a slot, and how it signs its messages.

"ring" and "fused" both plan from these, so a rank on one understands a rank on the other. Each
reads its matrices from the builder, in the order that LinkedBackend lists them, and makes room.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from overlap import _C
from overlap.comm.link import SLOT_ALIGNMENT, Link
from overlap.comm.operation import Operation
from overlap.layouts import round_up
from overlap.matmul.operand import Operand, block_scales, next_operand
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder
from overlap.problem import Problem


class Part(NamedTuple):
    """A shard that every peer gets. If `whole` is given, the ranks take `outer` turns in it."""

    shard: Matrix
    whole: Matrix | None
    outer: int = 1
    offset: int = 0  # In the slot.


class Target(NamedTuple):
    out: Matrix
    weight: Operand[Matrix]
    bias: Matrix | None


def _shared_terms(problem: Problem) -> Hashable:
    """What ranks must agree on. How each of them accumulates is its own affair."""
    return problem._replace(recipe=problem.recipe._replace(tf32=False, fast_accum=False))


def _cargo(builder: Builder, outers: Sequence[int]) -> tuple[list[Part], Hashable]:
    parts = [Part(builder.matrix(), builder.matrix(), outer) for outer in outers]
    return parts, tuple((p.shard.dtype, p.shard.rows, p.shard.cols, p.outer) for p in parts)


def _placed(link: Link, parts: Sequence[Part]) -> list[Part]:
    placed, end = [], 0
    for part in parts:
        placed.append(part._replace(offset=round_up(end, SLOT_ALIGNMENT)))
        end = placed[-1].offset + part.shard.nbytes
    link.reserve(end)
    return placed


def messages_of(link: Link, parts: Sequence[Part]) -> list[list[_C.Piece]]:
    """For the copy engines, by step."""
    steps = range(link.team.size)
    return [[link.piece(step, part.shard, part.offset) for part in parts] for step in steps]


class Gather:
    def __init__(
        self, link: Link, builder: Builder, problem: Problem, outers: Sequence[int]
    ) -> None:
        self.own = own = next_operand(builder)
        whole, whole_scales, _ = builder.optional(), builder.optional(), builder.optional()
        self.targets = [
            Target(builder.matrix(), next_operand(builder), builder.optional())
            for _ in problem.widths
        ]
        parts = [Part(own.values, whole, problem.outer)]
        # A shared per-tensor scale need not travel.
        if scales := own.scales if problem.own_scales else block_scales(own):
            parts.append(Part(scales, whole_scales, problem.outer))
        cargo, terms = _cargo(builder, outers)
        self.parts = _placed(link, parts + cargo)
        self.values, self.scales = self.parts[0], self.parts[1] if scales else None
        self.cargo = self.parts[len(parts) :]
        self.signature = link.signature(problem.operation, (_shared_terms(problem), terms))


class Reduction:
    def __init__(self, link: Link, builder: Builder, problem: Problem) -> None:
        self.a = next_operand(builder)
        for _ in Operand._fields:
            builder.optional()  # Nothing is gathered.
        self.out, self.weight = builder.matrix(), next_operand(builder)
        self.bias = builder.optional()
        self.rows = problem.chunk_rows(link.team.size)
        link.reserve(self.rows * self.out.cols * self.out.dtype.itemsize)
        self.signature = link.signature(problem.operation, _shared_terms(problem))


class BulkGather:
    def __init__(self, link: Link, builder: Builder, outers: Sequence[int]) -> None:
        cargo, terms = _cargo(builder, outers)
        self.parts = _placed(link, cargo)
        self.signature = link.signature(Operation.BULK_GATHER, terms)


class BulkScatter:
    def __init__(self, link: Link, builder: Builder) -> None:
        self.summand, self.out = builder.matrix(), builder.matrix()
        link.reserve(self.out.nbytes)
        terms = (self.out.dtype, self.out.rows, self.out.cols)
        self.signature = link.signature(Operation.BULK_SCATTER, terms)


class AmaxGather:
    def __init__(self, link: Link, builder: Builder) -> None:
        amax, amaxes = builder.matrix(), builder.matrix()
        column = Matrix.at(amaxes.base, 0, amax.dtype, link.team.size, 1)
        (self.part,) = _placed(link, [Part(amax, column)])
        self.signature = link.signature(Operation.SHARE_AMAX, None)
