"""Brings operands into a form that cuBLASMp takes: its types, no gaps, and padded sizes."""

from typing import NamedTuple

import torch
from torch import Tensor

from overlap.formats import BLOCK, SCALE_TILE
from overlap.layouts import ALIGNMENT, ceil_div, padded, round_up
from overlap.matmul import local
from overlap.matmul.operand import Operand, block_scales, tensor_scale
from overlap.matmul.route import Kernel, Route
from overlap.quant.reference import swizzle


class Units(NamedTuple):
    """What sizes are padded to."""

    rows: int  # Of each rank's share.
    columns: int  # k and the width.

    @classmethod
    def of(cls, route: Route) -> "Units":
        # Swizzled scales can be cut and joined only at whole tiles.
        if route.kernel is Kernel.BLOCK_SCALED:
            return cls(SCALE_TILE, SCALE_TILE)
        return cls(1, ALIGNMENT if route.on_fp8_cores else ALIGNMENT // 2)


def prepared(
    operand: Operand[Tensor], route: Route, runs: int, rows: int, k: int, k_major: bool
) -> Operand[Tensor]:
    """Its `scales` are the per-tensor scale, or the swizzled block scales."""
    dtype = operand.values.dtype if route.on_fp8_cores else route.compute
    values = padded(local.converted(operand, dtype, k_major), runs, rows, k)
    blocks = block_scales(operand)
    if blocks is None or route.kernel is not Kernel.BLOCK_SCALED:
        return Operand(values, tensor_scale(operand))
    same_tiles = rows == (round_up(len(blocks), SCALE_TILE) if runs == 1 else len(blocks))
    if operand.swizzled is not None and same_tiles:
        return Operand(values, operand.swizzled)
    return Operand(values, swizzle(padded(blocks, runs, rows, ceil_div(k, BLOCK))))


def with_scale_applied(operand: Operand[Tensor]) -> Operand[Tensor]:
    """For an operand that was decoded to FP32."""
    assert operand.values.dtype == torch.float32
    return operand if operand.scales is None else Operand(operand.values * operand.scales)
