"""Checks the cast kernels against the specification, which runs on the CPU."""

import math

import torch
from torch import Tensor

from overlap.check.cases import CastCase
from overlap.check.operands import draw
from overlap.check.precisions import FORMATS
from overlap.check.verdict import expect_equal
from overlap.options import FP8, MXFP8, Scaling
from overlap.quant.quantize import quantize

DIMS = {"rows": (-1,), "columns": (-2,), "both": (-1, -2)}


def _awkward_values(case: CastCase) -> Tensor:
    """Rows from subnormal to huge, with zeros, ties, the formats' limits and non-finite values."""
    dtype = FORMATS[case.source].dtype
    info, (rows, cols) = torch.finfo(dtype), map(int, case.shape.split("x"))
    values = draw(case, (rows, cols), False, torch.float32, torch.device("cpu"))
    if FORMATS[case.format].scaling == "mxfp8":
        exponents = torch.linspace(math.log2(info.tiny) - 6, math.log2(info.max) - 3, rows)
        values = values * exponents.exp2()[:, None]
    values[rows // 2 : rows // 2 + 1] = 0
    special = [math.nan, math.inf, -math.inf, -0.0, 448, 449, 480, 57344, 17, 19, info.tiny / 4]
    for index, value in enumerate(special[: values.numel() // 64]):
        values[index * 11 % rows, index * 41 % cols] = value
    return values.to(dtype)


def check_cast(case: CastCase, device: torch.device) -> None:
    wanted, other_rule = FORMATS[case.format], case.rule == "other_rule"
    scaling: Scaling = MXFP8(rounding="floor" if other_rule else "ceil")
    scale = None
    if wanted.scaling == "fp8":
        scaling, scale = FP8(), 0.003 if other_rule else None
    values = _awkward_values(case)
    result = quantize(values.to(device), scaling, wanted.dtype, DIMS[case.dims], scale)
    expected = quantize(values, scaling, wanted.dtype, DIMS[case.dims], scale)
    parts = ("data", "scales", "swizzled_scales")[: 3 if wanted.scaling == "mxfp8" else 2]
    for dim in DIMS[case.dims]:
        for part in parts:
            ours, theirs = (getattr(each.along(dim), part) for each in (result, expected))
            expect_equal(f"{part} along dim {dim}", ours.cpu(), theirs)
