"""Sums partial results in FP32, in a fixed order, and applies what a GEMM's epilogue could not."""

import triton
import triton.language as tl

ELEMENTS = tl.constexpr(1024)


@triton.jit
def combine(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    c: tl.tensor,
    elements: tl.tensor,
    cols: tl.tensor,
    count: tl.tensor,
    part_stride: tl.tensor,
    beta: tl.tensor,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = at < elements
    total = tl.zeros((ELEMENTS,), tl.float32)
    for part in range(count):
        total += tl.load(parts + part * part_stride + at, inside).to(tl.float32)
    if c is not None:
        total += beta * tl.load(c + at, inside).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + at % cols, inside).to(tl.float32)
    tl.store(out + at, total, inside)


@triton.jit
def scaled_alpha(a_scale: tl.tensor, b_scale: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    if a_scale is not None:
        alpha *= tl.load(a_scale)
    if b_scale is not None:
        alpha *= tl.load(b_scale)
    return alpha


@triton.jit
def factors(
    out: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor, alpha: tl.tensor, beta: tl.tensor
) -> None:
    """Alpha and beta for a GEMM that takes no scales itself."""
    tl.store(out, scaled_alpha(a_scale, b_scale, alpha))
    tl.store(out + 1, beta)
