"""Styles for torch's `parallelize_module`."""

from overlap.dtensor.shared import SharedGather
from overlap.dtensor.styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel", "SharedGather"]
