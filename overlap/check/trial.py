"""One case on one rank: its operands, the call, and what the call must return."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import overlap
from overlap.check import verdict
from overlap.check.cases import SHAPES, TILED_SHAPES, Case
from overlap.check.operands import draw, effective, in_format, laid_out, storage_of
from overlap.check.precisions import PRECISIONS, Precision
from overlap.check.verdict import Expected, Mismatch, expect_close, expect_equal
from overlap.formats import E4M3, E5M2, LARGEST
from overlap.matmul.operand import Input
from overlap.options import Options
from overlap.quant.tensor import QuantizedTensor

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ag": overlap.all_gather_gemm,
    "rs": overlap.gemm_reduce_scatter,
    "ar": overlap.gemm_all_reduce,
    "gemm": overlap.gemm,
}
ALPHA, BETA, OUT_SCALE = 0.5, -2.0, 0.5


class Trial:
    def __init__(
        self,
        case: Case,
        group: Any,
        rank: int,
        size: int,
        device: torch.device,
        sizes: tuple[int, int, int] | None = None,
        precision: Precision | None = None,
    ) -> None:
        """`sizes` (one rank's rows, n, k) and `precision` replace those that the case names."""
        self.case, self.group, self.rank, self.size, self.device = case, group, rank, size, device
        self.precision = precision or PRECISIONS[case.precision]
        rows, width, self._k = sizes or (SHAPES | TILED_SHAPES)[case.shape]
        if case.operation == "rs":
            rows *= size
        elif case.operation == "ar" and case.shape == "aligned":
            rows *= size  # The other shapes leave ranks unequal shares, or none.
        self._leading = {"matrix": (rows,), "dim0": (rows, 2), "dim1": (2, rows)}[case.form]
        self._dim = int(case.form == "dim1")
        self._widths = (width, 2 * width) if case.extra == "list" else (width,)
        self._integers = case.data == "integers"

        self.a = self.as_a(self.values_of_a(rank), rank)
        self.weights = [self.weight(rank, index) for index in range(len(self._widths))]
        self.biases = [
            self._draw(("bias", width), width) if case.bias == "bias" else None
            for width in self._widths
        ]
        self.c = None
        if case.extra in ("c", "fp32_c", "in_place") or case.extra.endswith("with_c"):
            wide = case.extra in ("fp32_c", "to_e5m2_with_c")
            self.c = self._draw("c", *self._leading, width).to(torch.float if wide else self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        source = self.precision.source
        if self.case.extra.startswith("to_"):
            return E5M2 if "e5m2" in self.case.extra else E4M3
        other = torch.float16 if source == torch.bfloat16 else torch.bfloat16
        return {"out_same": source, "out_fp32": torch.float32, "out_other": other}[self.case.out]

    def _draw(self, seed: object, *shape: int) -> Tensor:
        return draw((self.case, seed), shape, self._integers, self.precision.source, self.device)

    def _scale(self, rank: int) -> float | None:
        """Powers of two keep integers exact, and still differ between ranks."""
        return 0.5 ** (1 + rank % 3) if self._integers else None

    def _layout(self, side: int, k_major: str) -> str:
        layout = self.case.layout
        return layout if layout == "sliced" else "k" if layout[side] == k_major else "outermost"

    def values_of_a(self, rank: int) -> Tensor:
        values = self._draw(("a", rank), *self._leading, self._k)
        return values if self._integers else values * (1 + rank / 4)

    def as_a(self, values: Tensor, rank: int) -> Input:
        return in_format(
            laid_out(values, self._layout(0, "n")), self.precision.a, self._scale(rank)
        )

    def weight(self, rank: int, index: int = 0) -> Input:
        values = laid_out(
            self._draw(("b", rank, index), self._widths[index], self._k), self._layout(1, "t")
        )
        return in_format(values, self.precision.b, self._scale(rank + 1)).t()

    def inputs(self) -> list[Tensor]:
        operands = (self.a, *self.weights, *self.biases, self.c)
        return [tensor for operand in operands for tensor in storage_of(operand)]

    def _keywords(self, backend: str | Options) -> dict[str, Any]:
        case = self.case
        keywords: dict[str, Any] = {"scaling": self.precision.scaling}
        keywords["bias"] = self.biases if case.extra == "list" else self.biases[0]
        if self.dtype != self.precision.source:
            keywords["out_dtype"] = self.dtype
        if case.operation != "gemm":
            keywords |= {"group": self.group, "backend": backend, "dim": self._dim}
        if case.extra == "gathered":
            keywords["return_gathered"] = True
        return keywords

    @property
    def _b(self) -> Any:
        return self.weights if self.case.extra == "list" else self.weights[0]

    def explain(self, backend: str | Options) -> overlap.Explanation:
        function = FUNCTIONS[self.case.operation]
        return overlap.explain(function, self.a, self._b, **self._keywords(backend))

    def caller(self, backend: str | Options) -> Callable[[], Any]:
        function, keywords = FUNCTIONS[self.case.operation], self._keywords(backend)
        a, b, c = self.a, self._b, self.c
        if self.dtype.itemsize == 1 and self.case.extra != "to_e4m3_by_amax":
            keywords["out_scale"] = OUT_SCALE
        if c is None:
            return lambda: function(a, b, **keywords)
        if self.case.extra != "in_place":
            return lambda: function(a, b, c, ALPHA, BETA, **keywords)
        return lambda: function(a, b, total := c.clone(), ALPHA, BETA, out=total, **keywords)

    @cached_property
    def _gathered(self) -> Tensor:
        shards = [self.as_a(self.values_of_a(rank), rank) for rank in range(self.size)]
        scaling = self.precision.scaling
        if plain := [shard for shard in shards if isinstance(shard, Tensor)]:
            return effective(torch.cat(plain, self._dim), scaling)
        return torch.cat([effective(shard, scaling) for shard in shards], self._dim)

    def _left(self, rank: int) -> Tensor:
        if self.case.operation == "ag":
            return self._gathered
        left = effective(self.as_a(self.values_of_a(rank), rank), self.precision.scaling)
        if self.case.operation != "rs":
            return left
        return left.tensor_split(self.size, self._dim)[self.rank]

    @cached_property
    def _expected(self) -> list[Expected]:
        return [self._expect(index) for index in range(len(self._widths))]

    def _expect(self, index: int) -> Expected:
        reduces = self.case.operation in ("rs", "ar")
        value = terms = products = torch.zeros((), dtype=torch.float64, device=self.device)
        for rank in range(self.size) if reduces else (self.rank,):
            left = self._left(rank)
            right = effective(self.weight(rank, index).t(), self.precision.scaling).t()
            partial = left @ right
            value, products = value + partial, products + left.abs() @ right.abs()
            terms = terms + partial.abs() if reduces else terms
        if self.c is not None:
            value = ALPHA * value + BETA * self.c.double()
            products = products + self.c.double().abs()
        if (bias := self.biases[index]) is not None:
            terms = terms + (value.abs() + bias.abs()) * (self.dtype.itemsize > 1) / 2
            value = value + bias
        return Expected(value, terms, products)

    def verify(self, result: Any, kernel: str) -> None:
        """`kernel` is the one that `explain` names."""
        if self.case.extra == "gathered":
            result, gathered = result
            self._verify_gathered(gathered)
        scaling = self.precision.scaling
        accumulation = verdict.FP32_ACCUMULATION
        if "FP8 GEMM" in kernel and (self.device.type == "cuda" or "re-based" in kernel):
            fast = scaling is not None and scaling.fast_accum
            accumulation = verdict.FAST_FP8_ACCUMULATION if fast else verdict.FP8_ACCUMULATION
        elif "tf32" in kernel and self.precision.source == torch.float32:
            accumulation = verdict.TF32_OPERANDS
        # A scale of amax / 448 is no power of two.
        exact = self._integers and not (scaling and scaling.name == "fp8")
        results = result if self.case.extra == "list" else [result]
        for output, expected in zip(results, self._expected, strict=True):
            if isinstance(output, QuantizedTensor):
                self._verify_fp8(output, expected, accumulation)
            elif not output.is_contiguous():
                raise Mismatch(f"the result has strides {output.stride()}, and is not contiguous")
            elif exact:
                expect_equal("the result", output, expected.value.to(self.dtype))
            else:
                expect_close("the result", output, expected, self.dtype, accumulation)

    def _verify_gathered(self, gathered: Input) -> None:
        quantised = bool(self.precision.a.scaling or self.precision.scaling)
        if isinstance(gathered, QuantizedTensor) != quantised:
            raise Mismatch(f"the gathered input is a {type(gathered).__name__}")
        expect_equal("the gathered input", effective(gathered, None), self._gathered)

    def _verify_fp8(self, output: QuantizedTensor, expected: Expected, accumulation: float) -> None:
        if output.dtype != self.dtype or output.amax is None:
            raise Mismatch(f"the result is {output}, with amax {output.amax}")
        largest = float(expected.value.abs().max()) if expected.value.numel() else 0.0
        if not abs(float(output.amax) - largest) <= largest / 64:
            raise Mismatch(f"amax is {float(output.amax)}, not {largest}")
        scale = OUT_SCALE
        if self.case.extra == "to_e4m3_by_amax":
            scale = float(output.amax) / LARGEST[self.dtype] or 1.0
        if not abs(float(output.scales) - scale) <= scale * 1e-6:
            raise Mismatch(f"the result's scale is {float(output.scales)}, not {scale}")
        stored = Expected(*(each / scale for each in expected))
        expect_close("the result", output.data.double(), stored, self.dtype, accumulation)
