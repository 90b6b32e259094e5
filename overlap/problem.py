"""What a collective call asks for, in terms that are the same on every rank."""

from typing import NamedTuple

import torch

from overlap.comm.operation import Operation
from overlap.matmul.route import Recipe


class Problem(NamedTuple):
    operation: Operation
    recipe: Recipe
    out_dtype: torch.dtype
    rows: int  # Of this rank's a, as a matrix.
    k: int
    widths: tuple[int, ...]
    outer: int = 1  # The product of a's dimensions before the one that is gathered or scattered.
    own_scales: bool = False  # Each gathered shard has a per-tensor scale of its own.

    def chunk_rows(self, size: int) -> int:
        """The rows that belong to one rank."""
        return self.rows if self.operation is Operation.ALL_GATHER else -(-self.rows // size)

    def out_rows(self, size: int) -> int:
        if self.operation is Operation.ALL_GATHER:
            return self.rows * size
        return self.rows // size if self.operation is Operation.REDUCE_SCATTER else self.rows
