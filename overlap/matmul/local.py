"""Products and conversions that involve no peer."""

import torch
from torch import Tensor

from overlap import _C
from overlap.hardware import hardware_of
from overlap.layouts import dense
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand, block_scales, next_operand
from overlap.matmul.planner import Planner, engine_for
from overlap.matmul.route import Recipe, Route, choose_route, writes_fp8
from overlap.options import FP8
from overlap.plan.program import Builder, run_local
from overlap.quant.cast import cast
from overlap.quant.reference import finite_amax


def route_of(recipe: Recipe, a: Tensor, b: Tensor) -> Route:
    return choose_route(recipe, hardware_of(a.device), a.shape[0], a.shape[1], b.shape[:1])


def multiply(
    recipe: Recipe,
    out: Tensor,
    a: Operand[Tensor],
    b: Operand[Tensor],
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_scale: Tensor | None = None,
    amax: Tensor | None = None,
) -> Tensor:
    """Fills the dense `out` as an Epilogue of these arguments describes."""

    def plan(builder: Builder) -> list[_C.Work]:
        planner = Planner(builder, route_of(recipe, a.values, b.values))
        target, left, right = builder.matrix(), next_operand(builder), next_operand(builder)
        addends = builder.optional(), builder.optional()
        epilogue = Epilogue(*addends, alpha, beta, builder.optional(), builder.optional())
        planner.multiply(target, planner.prepare(left), planner.prepare(right), epilogue)
        return planner.engine.collect()

    run_local((recipe, alpha, beta), (out, *a, *b, bias, c, out_scale, amax), plan)
    return out


def multiply_to_fp8(
    recipe: Recipe,
    out: Tensor,
    a: Operand[Tensor],
    b: Operand[Tensor],
    bias: Tensor | None,
    c: Tensor | None,
    alpha: float,
    beta: float,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Fills the FP8 `out`. Returns its scale, and the largest magnitude before scaling."""
    direct = writes_fp8(route_of(recipe, a.values, b.values), recipe, out.dtype)
    if scale is None or not direct or not out.numel():
        wide = torch.empty_like(out, dtype=torch.float32)
        multiply(recipe, wide, a, b, bias, c, alpha, beta)
        result = cast(wide, FP8(), out.dtype, (-1,), scale)
        out.copy_(result.data)
        return result.scales, finite_amax(wide) if result.amax is None else result.amax
    addends = [addend for addend in (c, bias) if addend is not None]
    half = bool(addends) and all(addend.dtype == torch.float16 for addend in addends)
    c, bias = (t if t is None else t.to(torch.half if half else torch.bfloat16) for t in (c, bias))
    amax = torch.zeros_like(scale)
    multiply(recipe, out, a, b, bias, c, alpha, beta, scale.reciprocal(), amax)
    # The GEMM saturates an infinity, so the scale has to show it.
    return scale.masked_fill(amax.isinf(), torch.nan), amax


def converted(operand: Operand[Tensor], dtype: torch.dtype, k_major: bool = False) -> Tensor:
    """The values in `dtype`, row- or column-major without gaps, with any block scales applied."""
    values, scales = operand.values, None
    if values.dtype != dtype:
        scales = block_scales(operand)
    elif values.is_contiguous() or (not k_major and values.t().is_contiguous()):
        return values
    rows, cols = values.shape
    strides = (cols, 1) if k_major or values.stride(1) == 1 else (1, rows)
    out = torch.empty_strided((rows, cols), strides, dtype=dtype, device=values.device)

    def plan(builder: Builder) -> list[_C.Work]:
        engine = engine_for(builder)
        engine.convert(builder.matrix(), builder.matrix(), builder.optional())
        return engine.collect()

    if out.numel():
        run_local("convert", (out, values, scales), plan)
    return out


def addend(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A bias as the GEMM's epilogue takes it."""
    return None if tensor is None else dense(tensor if tensor.dtype == dtype else tensor.to(dtype))
