"""Plans the ring's transfers that no chunk of a GEMM consumes or produces.

A scatter exchange enqueues every send before its own chunk and waits after it. With independent
work as that chunk, it is a bulk transfer in either direction, and overlaps on one hardware queue.
"""

from collections.abc import Hashable, Sequence

from overlap import _C
from overlap.comm.link import SLOT_ALIGNMENT, Link
from overlap.comm.operation import Operation
from overlap.matmul.engine import Engine, Epilogue
from overlap.matmul.planner import engine_for
from overlap.plan.matrix import Matrix, round_up
from overlap.plan.program import Builder

Plan = tuple[list[_C.Exchange], Sequence[Matrix | None]]


class Cargo:
    """Shards that are only gathered. They lie in each slot from `start` to `end`."""

    def __init__(self, link: Link, builder: Builder, outers: Sequence[int], start: int) -> None:
        self._link, self.end = link, start
        self._parts: list[tuple[Matrix, Matrix, int, int]] = []
        for outer in outers:
            shard, whole = builder.matrix(), builder.matrix()
            offset = round_up(self.end, SLOT_ALIGNMENT)
            self._parts.append((shard, whole, outer, offset))
            self.end = offset + shard.nbytes
        self.wholes = [whole for _, whole, _, _ in self._parts]
        self.terms = tuple((s.dtype, s.rows, s.cols, outer) for s, _, outer, _ in self._parts)

    def pieces(self, step: int) -> list[_C.Piece]:
        return [self._link.piece(step, shard, offset) for shard, _, _, offset in self._parts]

    def unload(self, engine: Engine, step: int) -> None:
        rank, size = self._link.team.rank, self._link.team.size
        for shard, whole, outer, offset in self._parts:
            if shard.nbytes:
                run = shard.rows // outer
                rows = whole.take_rows((rank + step) % size * run, run, outer, size * run)
                engine.convert(rows, self._link.in_slot(step, shard, offset) if step else shard)


def _exchange(
    link: Link,
    operation: Operation,
    terms: Hashable,
    messages: list[list[_C.Piece]],
    beside: _C.Work,
    afterwards: Sequence[_C.Work],
) -> _C.Exchange:
    chunks: list[list[_C.Work]] = [[beside], *[[]] * (link.team.size - 1)]
    signature = link.signature(operation, terms)
    return _C.Exchange(_C.ExchangeKind.SCATTER, signature, 1, [], chunks, messages, afterwards)


def plan_gather(link: Link, builder: Builder, outers: Sequence[int], beside: _C.Work) -> Plan:
    cargo, engine = Cargo(link, builder, outers, 0), engine_for(builder)
    link.reserve(cargo.end)
    steps = range(link.team.size)
    for step in steps:
        cargo.unload(engine, step)
    messages, copies = [cargo.pieces(step) for step in steps], engine.collect()
    exchange = _exchange(link, Operation.BULK_GATHER, cargo.terms, messages, beside, copies)
    return [exchange], cargo.wholes


def plan_scatter(link: Link, builder: Builder, beside: _C.Work) -> Plan:
    rank, size = link.team.rank, link.team.size
    partial, out, engine = builder.matrix(), builder.matrix(), engine_for(builder)
    link.reserve(out.nbytes)
    shares = [partial.take_rows((rank - step) % size * out.rows, out.rows) for step in range(size)]
    if out.nbytes:
        engine.convert(link.in_slot(0, out), shares[0])
        engine.combine(out, link.all_slots(out), Epilogue())
    messages = [[link.piece(step, share)] for step, share in enumerate(shares)]
    terms = (out.dtype, out.rows, out.cols)
    return [_exchange(link, Operation.BULK_SCATTER, terms, messages, beside, engine.collect())], [
        out
    ]
