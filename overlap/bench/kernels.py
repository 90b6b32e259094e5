"""Casts and local products on a whole GPU, each beside its baseline and its target."""

import importlib.util
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch

import overlap
from overlap.bench import fused_gemm
from overlap.bench.contest import Baseline, Contest, random_matrix
from overlap.bench.timer import Work
from overlap.check.operands import effective
from overlap.formats import E4M3
from overlap.matmul.operand import Input

CAST_SHAPES = [(256, 1024), (2048, 4096), (8192, 4096), (16384, 8192), (12000, 5120)]
# M, N, K of Llama-3 70B's MLP on 8 ranks, and of 8B's on 2.
MLP_SHAPES = [(8192, 7168, 8192), (8192, 8192, 3584), (4096, 14336, 4096), (4096, 4096, 7168)]
VECTOR_SHAPES = [(1, 28672, 8192), (16, 28672, 8192), (1, 8192, 28672), (8, 14336, 4096)]
DEFAULT_GROUPS = ("casts", "products", "vectors", "fused")
GROUPS = (*DEFAULT_GROUPS, "tiles")


def _torchao() -> Any:
    if importlib.util.find_spec("torchao") is None:
        return None
    return importlib.import_module("torchao.prototype.mx_formats.mx_tensor")


def _compiled(function: Callable[..., object]) -> Callable[..., object]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _casts(rows: int, cols: int) -> Iterator[Contest]:
    x, mx = random_matrix(rows, cols), _torchao()
    copy, large = partial(torch.empty_like(x).copy_, x), x.nbytes >= 64 << 20
    for label, dims, target in (
        ("rows", [-1], 0.92),
        ("columns", [-2], 0.85),
        ("both", [-1, -2], 0.85),
    ):
        ours = partial(overlap.quantize, x, "mxfp8", dim=dims)
        moved = (2 + len(dims) * (1 + 1 / 32)) / 4
        baselines = [Baseline("device copy of as many bytes", copy, target, moved)] if large else []
        if label == "rows":
            theirs = None
            if mx:
                mode = mx.ScaleCalculationMode.RCEIL
                theirs = partial(_compiled(mx.to_mx), x, E4M3, 32, mode, is_swizzled_scales=True)
            baselines.append(Baseline("compiled torchao", theirs, 1.0))
        if baselines:
            modes = ("graph",) if large else ("graph", "eager")
            yield Contest(f"MXFP8 cast, {label}", (rows, cols), ours, baselines, modes)


def _checked_gemm(a: Input, b: Input, scaling: Any = None) -> Work:
    work = partial(overlap.gemm, a, b, scaling=scaling)
    expected = effective(a, None)[:64] @ effective(b, None)
    error = float((work()[:64] - expected).norm() / expected.norm())
    if not error < 2**-7:
        raise overlap.OverlapError(f"gemm is off by {error:.3g} on {a} and {b}")
    return work


def _products(m: int, n: int, k: int) -> Iterator[Contest]:
    x, weight, mx = random_matrix(m, k), random_matrix(n, k), _torchao()
    a, b = overlap.quantize(x, "fp8"), overlap.quantize(weight, "fp8").t()
    for label, fast in (("FP8 gemm", False), ("FP8 gemm, fast accumulation", True)):
        operands = (a.data, b.data, a.scales, b.scales)
        scaled = partial(torch._scaled_mm, *operands, out_dtype=x.dtype, use_fast_accum=fast)
        ours = _checked_gemm(a, b, overlap.FP8(fast_accum=fast))
        yield Contest(label, (m, n, k), ours, [Baseline("torch._scaled_mm", scaled, 0.98)])

    bf16 = [Baseline("BF16 cuBLAS", partial(torch.mm, x, weight.t()), 0.9)]
    yield Contest("BF16 × FP8", (m, n, k), _checked_gemm(x, b), bf16)
    yield Contest("FP8 × BF16", (m, n, k), _checked_gemm(a, weight.t()), bf16)

    a, b = overlap.quantize(x, "mxfp8"), overlap.quantize(weight, "mxfp8").t()
    eager = compiled = None
    if mx:
        emulated = {"kernel_preference": mx.KernelPreference.EMULATED}
        left, right = (mx.MXTensor.to_mx(each, E4M3, 32, **emulated) for each in (x, weight))
        eager = partial(torch.mm, left, right.t())
        compiled = partial(_compiled(lambda p, q: torch.mm(p, q.t())), left, right)
    for label, scaling, target in (
        ("exact", overlap.MXFP8(), 1.4),
        ("re-based", overlap.MXFP8(rebase=True), 2.4),
        ("re-based, fast accumulation", overlap.MXFP8(rebase=True, fast_accum=True), 2.4),
    ):
        baselines = [
            Baseline("eager torchao", eager, target),
            Baseline("compiled torchao", compiled, None),
        ]
        yield Contest(f"MXFP8 gemm, {label}", (m, n, k), _checked_gemm(a, b, scaling), baselines)


def _vectors(m: int, n: int, k: int) -> Iterator[Contest]:
    x, weight = random_matrix(m, k), random_matrix(n, k)
    for label, matrix, scaling in (
        ("FP8", weight.t(), "fp8"),
        ("FP8 stored k × n", weight.t().contiguous(), "fp8"),
        ("MXFP8", weight.t(), "mxfp8"),
    ):
        b = overlap.quantize(matrix, scaling, dim=-2 if matrix.stride(0) == 1 else -1)
        baseline = Baseline("BF16 cuBLAS", partial(torch.mm, x, matrix), 1.7)
        yield Contest(f"few BF16 rows × {label}", (m, n, k), _checked_gemm(x, b), [baseline])


def groups(names: Collection[str]) -> list[Callable[[], Iterator[Contest]]]:
    """Each makes its tensors only when it is called. "tiles" includes "fused"."""
    fused = partial(fused_gemm.contests, each_tile="tiles" in names)
    every: dict[str, list[Callable[[], Iterator[Contest]]]] = {
        "casts": [partial(_casts, *shape) for shape in CAST_SHAPES],
        "products": [partial(_products, *shape) for shape in MLP_SHAPES],
        "vectors": [partial(_vectors, *shape) for shape in VECTOR_SHAPES],
        "tiles" if "tiles" in names else "fused": [
            partial(fused, each) for each in fused_gemm.SHAPES
        ],
    }
    return [group for name, listed in every.items() if name in names for group in listed]
