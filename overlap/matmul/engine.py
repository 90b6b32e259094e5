"""The few primitives that plans are made of. The CPU's are the specification of the GPU's."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from overlap import _C
from overlap.matmul.operand import Operand
from overlap.matmul.route import Route
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder


class Epilogue(NamedTuple):
    """out = (alpha × product + beta × c + bias) × out_scale, with amax taken before the scale."""

    bias: Matrix | None = None
    c: Matrix | None = None
    alpha: float = 1.0
    beta: float = 0.0
    out_scale: Matrix | None = None
    amax: Matrix | None = None


class Engine(ABC):
    """Each primitive adds its works to a list, which `collect` hands over."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._works: list[_C.Work] = []

    def collect(self) -> list[_C.Work]:
        works, self._works = self._works, []
        return works

    @abstractmethod
    def multiply(
        self, route: Route, out: Matrix, a: Operand[Matrix], b: Operand[Matrix], epilogue: Epilogue
    ) -> None:
        """One GEMM, on operands and an epilogue that the route's kernel takes as they are."""

    @abstractmethod
    def multiply_skinny(
        self, parts: Matrix, a: Operand[Matrix], b: Operand[Matrix], alpha: float
    ) -> None:
        """Fills the batch `parts` with matrices whose sum is the product."""

    def skinny_parts(self, a: Matrix, b: Matrix) -> int:
        return 1

    @abstractmethod
    def combine(self, out: Matrix, parts: Matrix, epilogue: Epilogue) -> None:
        """Sums the batch `parts` in order, then adds the epilogue's c and bias. All are dense."""

    @abstractmethod
    def convert(
        self,
        out: Matrix,
        source: Matrix,
        scales: Matrix | None = None,
        new_scales: Matrix | None = None,
    ) -> None:
        """Copies between layouts and types. Decodes with block `scales`, or re-bases them."""

    @abstractmethod
    def row_scales(self, out: Matrix, scales: Matrix) -> None:
        """Each row's largest block scale, in FP32."""

    @abstractmethod
    def swizzle(self, out: Matrix, scales: Matrix) -> None: ...
