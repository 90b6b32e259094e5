"""What a backend is given and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.comm.collectives import all_gather_into, reduce_scatter_into
from overlap.comm.team import Resource, Team
from overlap.formats import as_bytes
from overlap.hardware import hardware_of
from overlap.matmul.operand import Operand, block_scales
from overlap.matmul.route import Route, choose_route
from overlap.problem import Problem

# Local work for the current stream. It must not call the group.
Task = Callable[[], object]


class Shard(NamedTuple):
    """This rank's dense rows of a matrix, in which the ranks take `outer` turns."""

    rows: Tensor
    outer: int


class Call(NamedTuple):
    problem: Problem
    a: Operand[Tensor]  # Dense if it is to be gathered.
    weights: Sequence[Operand[Tensor]]
    biases: Sequence[Tensor | None]  # Dense, in the result's type.
    return_gathered: bool = False


class Result(NamedTuple):
    outputs: list[Tensor]  # Dense matrices.
    gathered: Operand[Tensor] | None = None  # With a column of scales if each shard had its own.
    cargo: Sequence[Tensor] = ()


class Backend[Settings](Resource, ABC):
    """One per team and device. Making one and running it are both collective."""

    @staticmethod
    def refusal(team: Team, device: torch.device) -> str | None:
        """Why the team cannot use this backend. Collective, and the same on every rank."""
        return None

    @staticmethod
    def route(problem: Problem, size: int, device: torch.device) -> Route:
        """The kernel that multiplies one rank's rows."""
        rows = problem.chunk_rows(size)
        return choose_route(problem.recipe, hardware_of(device), rows, problem.k, problem.widths)

    @abstractmethod
    def run(self, call: Call, options: Settings) -> Result: ...

    @abstractmethod
    def share_amax(self, amax: Tensor) -> Tensor:
        """A vector of every rank's number, in any order."""

    def run_with_cargo(self, call: Call, options: Settings, cargo: Sequence[Shard]) -> Result:
        """An all-gather product that also gathers `cargo`."""
        return self.run(call, options)._replace(cargo=self.gather_beside(cargo, lambda: None))

    def gather_beside(self, shards: Sequence[Shard], task: Task) -> list[Tensor]:
        """Gathers each shard while `task` runs."""
        wholes, group = [self.empty_whole(shard.rows) for shard in shards], self.team.group
        transfers: list[Any] = [
            all_gather_into(as_bytes(whole), as_bytes(shard.rows.detach()), group, async_op=True)
            for shard, whole in zip(shards, wholes, strict=True)
            if whole.numel()
        ]
        task()
        for transfer in transfers:
            transfer.wait()
        pairs = zip(shards, wholes, strict=True)
        return [swap_runs(whole, self.team.size, shard.outer) for shard, whole in pairs]

    def scatter_beside(self, summand: Tensor, task: Task) -> Tensor:
        """This rank's run of rows of the sum of the ranks' dense matrices, while `task` runs."""
        out = self.empty(len(summand) // self.team.size, summand.shape[1], summand.dtype)
        group = self.team.group
        transfer = out.numel() and reduce_scatter_into(out, summand, group=group, async_op=True)
        task()
        if transfer:
            transfer.wait()
        return out

    def empty_whole(self, shard: Tensor) -> Tensor:
        return self.empty(len(shard) * self.team.size, shard.shape[1], shard.dtype)

    def empty(self, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return torch.empty((rows, cols), dtype=dtype, device=self.device)


def swap_runs(matrix: Tensor, first: int, second: int) -> Tensor:
    """Reorders `first` × `second` equal runs of rows as `second` × `first`."""
    if first == 1 or second == 1 or not matrix.numel():
        return matrix
    runs = as_bytes(matrix).reshape(first, second, -1).transpose(0, 1)
    return runs.contiguous().view(matrix.shape).view(matrix.dtype)


def _map_rows(operand: Operand[Tensor], change: Callable[[Tensor], Tensor]) -> Operand[Tensor]:
    scales = operand.scales
    per_row = scales is not None and scales.dim() == 2
    return Operand(
        change(operand.values), change(scales) if scales is not None and per_row else scales
    )


def to_rank_order(operand: Operand[Tensor], outer: int, size: int) -> Operand[Tensor]:
    """Brings together the rows that belong to each rank, as a plain collective needs."""
    if outer == 1:
        return operand
    return _map_rows(operand, lambda part: swap_runs(part, outer, size))


def from_rank_order(result: Result, outer: int, size: int) -> Result:
    if outer == 1:
        return result

    def restore(part: Tensor) -> Tensor:
        return swap_runs(part, size, outer)

    gathered = result.gathered and _map_rows(result.gathered, restore)
    return Result([restore(output) for output in result.outputs], gathered)


def gather_operand(
    call: Call, size: int, all_gather: Callable[[Tensor], Tensor], values: Tensor | None = None
) -> Operand[Tensor]:
    """The shards of `a` in rank order. `values` are its elements, if those are gathered already."""
    a = call.a
    values = all_gather(a.values) if values is None else values
    if (blocks := block_scales(a)) is not None:
        return Operand(values, all_gather(blocks))
    if a.scales is None or not call.problem.own_scales:
        return Operand(values, a.scales)
    shard_scales = all_gather(a.scales.view(1, 1))
    return Operand(values, shard_scales.expand(size, call.problem.rows).reshape(-1, 1))
