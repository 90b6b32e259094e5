"""The "torch" backend: torch.distributed's collectives and local GEMMs, serial or pipelined."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from overlap import _C
from overlap.backends.base import Backend, Call, Result, from_rank_order, to_rank_order
from overlap.comm.collectives import all_gather_into, reduce_scatter_into
from overlap.comm.operation import Operation
from overlap.comm.topology import mapping_refusal, places
from overlap.formats import SCALE_TILE, as_bytes
from overlap.hardware import hardware_of
from overlap.layouts import ceil_div, dense, round_up
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand, block_scales, next_operand, take_rows
from overlap.matmul.planner import Planner
from overlap.matmul.route import Route, choose_route
from overlap.options import Torch
from overlap.plan.program import Builder, run_local
from overlap.problem import Problem

# Smaller chunks would lose more to launches and latency than they hide.
MOST_CHUNKS, LEAST_CHUNK_BYTES, LEAST_CHUNK_ROWS = 4, 2**20, 256


class _Rows(NamedTuple):
    """As Matrix.take_rows."""

    start: int
    length: int
    runs: int = 1
    every: int = 0


def _chunks(rows: int, count: int, runs: int) -> list[_Rows]:
    """Each takes its share of all `runs` runs of `rows` rows."""
    if count == 1 or not rows:
        return [_Rows(0, rows, runs, rows)]
    length = ceil_div(rows, count)
    length = round_up(length, SCALE_TILE) if length > SCALE_TILE else length
    return [_Rows(at, min(length, rows - at), runs, rows) for at in range(0, rows, length)]


def _multiply(
    route: Route,
    out: Tensor,
    a: Operand[Tensor],
    b: Operand[Tensor],
    bias: Tensor | None = None,
    *,
    of_out: _Rows | None = None,
    of_a: _Rows | None = None,
) -> None:
    def adjacent(rows: _Rows) -> _Rows:
        return _Rows(rows.start, rows.length * rows.runs) if rows.length == rows.every else rows

    def plan(builder: Builder) -> list[_C.Work]:
        planner, target = Planner(builder, route), builder.matrix()
        left, right = next_operand(builder), next_operand(builder)
        target = target.take_rows(*adjacent(of_out)) if of_out else target
        if of_a and of_a.length * of_a.runs < left.values.rows:
            left = take_rows(left, *of_a)
        epilogue = Epilogue(builder.optional())
        planner.multiply(target, planner.prepare(left), planner.prepare(right), epilogue)
        return planner.engine.collect()

    run_local((route, of_out, of_a), (out, *a, *b, bias), plan)


def _wait(transfers: Sequence[Any]) -> None:
    for transfer in filter(None, transfers):
        transfer.wait()


class TorchBackend(Backend[Torch]):
    @staticmethod
    def route(problem: Problem, size: int, device: torch.device) -> Route:
        whole = problem.operation is Operation.ALL_GATHER and not problem.own_scales
        rows = problem.rows * size if whole else problem.rows
        return choose_route(problem.recipe, hardware_of(device), rows, problem.k, problem.widths)

    def run(self, call: Call, options: Torch) -> Result:
        problem, size = call.problem, self.team.size
        count = self._count(problem) if isinstance(options.chunks, str) else options.chunks
        route = self.route(problem, size, self.device)
        if problem.operation is Operation.ALL_GATHER:
            result = self._gather(call, route, _chunks(problem.rows, count, size))
            return from_rank_order(result, problem.outer, size)
        runs = size if problem.operation is Operation.REDUCE_SCATTER else 1
        return Result([self._reduce(call, route, _chunks(problem.rows // runs, count, runs))])

    def _count(self, problem: Problem) -> int:
        """One where the ring could run: there this backend is the baseline."""
        rows, row_bytes = problem.rows, sum(problem.widths) * problem.out_dtype.itemsize
        if problem.operation is Operation.ALL_GATHER:
            rows, row_bytes = rows * self.team.size, problem.k * problem.recipe.a.dtype.itemsize
        count = min(MOST_CHUNKS, rows // LEAST_CHUNK_ROWS, rows * row_bytes // LEAST_CHUNK_BYTES)
        return count if count > 1 and self._is_spread() else 1

    def _is_spread(self) -> bool:
        team, device = self.team, self.device
        return team.once(("spread", device), lambda: bool(mapping_refusal(places(team, device))))

    def share_amax(self, amax: Tensor) -> Tensor:
        return self._start_gather(amax.view(1, 1), False)[0].view(-1)

    def _start_gather(self, shard: Tensor, aside: bool) -> tuple[Tensor, Any]:
        whole, group = self.empty_whole(shard), self.team.group
        parts = as_bytes(whole), as_bytes(shard.detach())
        return whole, whole.numel() and all_gather_into(*parts, group, async_op=aside)

    def _gather(self, call: Call, route: Route, chunks: Sequence[_Rows]) -> Result:
        problem, size, scales = call.problem, self.team.size, call.a.scales
        parts = [call.a.values] + [each for each in [block_scales(call.a)] if each is not None]
        if problem.own_scales and scales is not None:
            scales = self.share_amax(scales)  # Ours come in rank order.
        started = [
            [self._start_gather(part.narrow(0, *chunk[:2]), len(chunks) > 1) for part in parts]
            for chunk in chunks
        ]
        outputs = [self.empty(problem.rows * size, n, problem.out_dtype) for n in problem.widths]
        for chunk, pairs in zip(chunks, started, strict=True):
            (values, *blocks), transfers = zip(*pairs, strict=True)
            _wait(transfers)
            shares = [(Operand(values, blocks[0] if blocks else scales), chunk, None)]
            if problem.own_scales and scales is not None:
                shares = self._by_rank(values, scales, chunk)
            for out, weight, bias in zip(outputs, call.weights, call.biases, strict=True):
                for a, of_out, of_a in shares:
                    _multiply(route, out, a, weight, bias, of_out=of_out, of_a=of_a)
        if not call.return_gathered:
            return Result(outputs)
        values, *blocks = (self._joined(pairs, chunks) for pairs in zip(*started, strict=True))
        if problem.own_scales and scales is not None:
            scales = scales.repeat_interleave(problem.rows).view(-1, 1)
        return Result(outputs, Operand(values, blocks[0] if blocks else scales))

    @staticmethod
    def _by_rank(values: Tensor, scales: Tensor, chunk: _Rows) -> list[Any]:
        """One GEMM takes one scale."""
        start, length, _, every = chunk
        return [
            (
                Operand(values, dense(scale)),
                _Rows(rank * every + start, length),
                _Rows(rank * length, length),
            )
            for rank, scale in enumerate(scales)
        ]

    @staticmethod
    def _joined(pairs: Sequence[tuple[Tensor, Any]], chunks: Sequence[_Rows]) -> Tensor:
        first = pairs[0][0]
        if len(chunks) == 1:
            return first
        pieces = [
            as_bytes(whole).unflatten(0, (chunk.runs, chunk.length))
            for (whole, _), chunk in zip(pairs, chunks, strict=True)
        ]
        return torch.cat(pieces, 1).flatten(0, 1).view(first.dtype)

    def _reduce(self, call: Call, route: Route, chunks: Sequence[_Rows]) -> Tensor:
        problem, group, aside = call.problem, self.team.group, len(chunks) > 1
        (weight,), (bias,), (width,) = call.weights, call.biases, problem.widths
        out = self.empty(problem.out_rows(self.team.size), width, problem.out_dtype)
        if not out.numel():
            return out
        a, transfers = to_rank_order(call.a, problem.outer, self.team.size), []
        for chunk in chunks:
            share = out.narrow(0, *chunk[:2])
            if problem.operation is Operation.REDUCE_SCATTER:
                partial = self.empty(chunk.runs * chunk.length, width, out.dtype)
                _multiply(route, partial, a, weight, of_a=chunk)
                transfers.append(reduce_scatter_into(share, partial, group=group, async_op=aside))
            else:
                _multiply(route, out, a, weight, of_out=chunk, of_a=chunk)
                transfers.append(dist.all_reduce(share, group=group, async_op=aside))
        _wait(transfers)
        return out if bias is None else out.add_(bias)
