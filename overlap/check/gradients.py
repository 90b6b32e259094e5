"""One case's backward pass on one rank, and the gradients that it must give."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from overlap.check import verdict
from overlap.check.operands import effective
from overlap.check.trial import ALPHA, BETA, FUNCTIONS, Trial
from overlap.check.verdict import Expected, expect_close
from overlap.layouts import as_rows
from overlap.matmul.operand import Input
from overlap.options import MXFP8, Options, Scaling


def _sum(terms: list[tuple[Tensor, Tensor]]) -> Expected:
    """Of pairs of a term, which may be rounded, and the magnitudes of its products."""
    values, products = (torch.stack(each) for each in zip(*terms, strict=True))
    rounded = values.abs().sum(0) * (len(terms) > 1) * len(terms) ** 0.5
    return Expected(values.sum(0), rounded, products.sum(0))


def _product(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    return left @ right, left.abs() @ right.abs()


class GradientTrial(Trial):
    def _incoming(self, rank: int, index: int) -> Tensor:
        """The gradient of a result. Both 16-bit types hold its values."""
        operation, leading = self.case.operation, list(self._leading)
        if operation in ("ag", "rs"):
            rows = leading[self._dim]
            leading[self._dim] = rows * self.size if operation == "ag" else rows // self.size
        rank *= operation != "ar"
        width = (*self._widths, self._k)[index]
        values = self._draw(("incoming", rank, index), *leading, width) * (1 + rank)
        return values.bfloat16().half().to(self.precision.source)

    @cached_property
    def _given(self) -> list[Tensor]:
        given = [
            self._incoming(self.rank, index).to(self.dtype) for index in range(len(self.weights))
        ]
        return [*given, self._incoming(self.rank, 1)] if self._through_gathered else given

    @property
    def _through_gathered(self) -> bool:
        return self.case.extra == "gathered" and "a" in self._wanted and not self.precision.scaling

    @cached_property
    def _wanted(self) -> dict[str, Tensor]:
        operands: dict[str, Input | None] = {"c": self.c}
        if self.case.gradients != "frozen_input":
            operands["a"] = self.a
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if self.case.gradients != "frozen_weights":
                operands[f"b{index}"] = weight
            operands[f"bias{index}"] = bias
        return {name: each for name, each in operands.items() if isinstance(each, Tensor)}

    def inputs(self) -> list[Tensor]:
        return [*super().inputs(), *self._given]

    def caller(self, backend: str | Options) -> Callable[[], Any]:
        function, keywords = FUNCTIONS[self.case.operation], self._keywords(backend)
        listed, given = self.case.extra == "list", self._given

        def call() -> dict[str, Tensor]:
            leaves = {name: each.detach().requires_grad_() for name, each in self._wanted.items()}
            weights = [leaves.get(f"b{index}", each) for index, each in enumerate(self.weights)]
            biases = [leaves.get(f"bias{index}") for index in range(len(weights))]
            results = function(
                leaves.get("a", self.a),
                weights if listed else weights[0],
                *((leaves["c"], ALPHA, BETA) if "c" in leaves else ()),
                **{**keywords, "bias": biases if listed else biases[0]},
            )
            outputs = ([results] if isinstance(results, Tensor) else results)[: len(given)]
            found = torch.autograd.grad(outputs, list(leaves.values()), given) if leaves else ()
            return dict(zip(leaves, found, strict=True))

        return call

    def _own_rows(self, whole: Tensor) -> Tensor:
        """Those for which this rank has an input."""
        gathers = self.case.operation == "ag"
        return whole.tensor_split(self.size, self._dim)[self.rank] if gathers else whole

    def _along_tokens(self, whole: Tensor, scaling: Scaling | None) -> Tensor:
        """As a matrix, with each rank's tokens in blocks of their own."""
        shares = self.size if self.case.operation in ("ag", "rs") else 1
        parts = [as_rows(part) for part in whole.tensor_split(shares, self._dim)]
        if isinstance(scaling, MXFP8):
            return torch.cat([effective(part.t(), scaling).t() for part in parts])
        return effective(torch.cat(parts), scaling)

    def _activations(self, rank: int) -> Tensor:
        a = self.as_a(self.values_of_a(rank), rank)
        if isinstance(a, Tensor):
            return a
        return a.dequantize(torch.float32 if a.scaling == "mxfp8" else self.precision.source)

    def _expected_gradients(self) -> dict[str, Expected]:
        operation, scaling = self.case.operation, self.precision.scaling
        for_gradients, everyone = scaling and scaling.for_gradients(), range(self.size)
        alpha = 1.0 if self.c is None else ALPHA

        def incoming(rank: int, index: int) -> Tensor:
            if operation != "rs":
                return self._incoming(rank, index)
            return torch.cat([self._incoming(each, index) for each in everyone], self._dim)

        a = self._activations(self.rank)
        if operation == "ag":
            a = torch.cat([self._activations(rank) for rank in everyone], self._dim)
        expected, of_a = {}, []
        for index in range(len(self.weights)):
            for rank in everyone if operation == "ag" else (self.rank,):
                gradient = self._own_rows(effective(incoming(rank, index), for_gradients))
                of_a.append(
                    _product(alpha * gradient, effective(self.weight(rank, index), scaling).t())
                )
            own = incoming(self.rank, index)
            tokens = self._along_tokens(a, scaling).t(), self._along_tokens(own, for_gradients)
            expected[f"b{index}"] = _sum([_product(alpha * tokens[0], tokens[1])])
            rows = as_rows(own).double()
            expected[f"bias{index}"] = _sum([(rows.sum(0), rows.abs().sum(0))])
            expected["c"] = _sum([(BETA * own.double(), own.double().abs())])
        if self._through_gathered:
            of_a += [
                (each := self._own_rows(self._incoming(rank, 1)).double(), each.abs())
                for rank in everyone
            ]
        return {**expected, "a": _sum(of_a)}

    def verify(self, result: Any, kernel: str) -> None:
        scaling, expected = self.precision.scaling, self._expected_gradients()
        rebased = isinstance(scaling, MXFP8) and scaling.rebase
        on_fp8_cores = rebased or (scaling is not None and self.device.type == "cuda")
        accumulation = verdict.FP8_ACCUMULATION if on_fp8_cores else verdict.FP32_ACCUMULATION
        for name, operand in self._wanted.items():
            what = f"the gradient of {name}"
            expect_close(what, result[name], expected[name], operand.dtype, accumulation)
