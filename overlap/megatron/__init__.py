"""Overlapped layers for Megatron-Core."""

from overlap.megatron.cpu import allow_cpu
from overlap.megatron.layers import ColumnParallelLinear, RowParallelLinear
from overlap.megatron.spec import Norm, convert_spec

__all__ = ["ColumnParallelLinear", "Norm", "RowParallelLinear", "allow_cpu", "convert_spec"]
