"""Tensor-parallel layers on plain tensors and a process group."""

from overlap.nn.linear import ColumnParallelLinear, RowParallelLinear
from overlap.nn.sequence import gather_sequence, split_sequence, sum_gradients

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "gather_sequence",
    "split_sequence",
    "sum_gradients",
]
