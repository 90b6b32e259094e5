"""Calls that are cheap to make on fresh data and to verify, for checks that make very many.

Operands hold -1, 0 and 1, which every format keeps. So a right result rounds to the exact product.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.check.precisions import PRECISIONS
from overlap.check.stage import OPERATIONS, Stage
from overlap.check.trial import FUNCTIONS
from overlap.check.verdict import Mismatch
from overlap.options import Options
from overlap.workers import captured

# Sums of this many terms stay below 256, up to which BF16 has every integer.
MOST_TERMS = 4096
# For a, b and the result: the dimension of the unsharded one that the ranks divide.
_SPLITS = {"ag": (0, 1, 1), "rs": (1, 0, 0), "ar": (1, 0, None)}


class Form(NamedTuple):
    operation: str
    backend: str | Options
    sizes: tuple[int, int, int]  # One rank's rows, n and k.
    precision: str = "bf16"
    transposed: bool = True  # As a layer's weight is.
    mode: str = "forward"  # Or "backward", or "graph".


def random_form(chance: random.Random, stage: Stage, backends: Sequence[str | Options]) -> Form:
    most = min(MOST_TERMS // stage.size, 512 if stage.on_gpu else 96)
    unit = chance.choice((1, 16, 16))  # The persistent GEMM takes only aligned widths.
    rows = chance.choice((0, 1, 7, *(chance.randint(1, most // 2) for _ in range(9))))
    n, k = (unit * chance.randint(1, most // unit) for _ in range(2))
    return Form(chance.choice(OPERATIONS), chance.choice(backends), (rows, n, k))


class Attempt:
    """One call, with data of its own."""

    def __init__(self, exercise: "Exercise", whole: Tensor) -> None:
        self.exercise, self._whole = exercise, whole
        self._a, self._b = exercise.own(whole, 0), exercise.b
        self._found: list[Tensor] = []
        if exercise.form.mode == "backward":
            self._b = self._b.detach().requires_grad_()
            self._a.requires_grad_()
            self._whole_gradient = exercise.draw(len(whole), exercise.weight.shape[1])
            self._gradient = exercise.own(self._whole_gradient, 2)

    def forward(self) -> None:
        self._found = [self.exercise.call(self._a, self._b)]

    def backward(self) -> None:
        if self._a.requires_grad:
            self._found += torch.autograd.grad(self._found, (self._a, self._b), self._gradient)

    def run(self) -> None:
        self.forward()
        self.backward()

    def verdict(self) -> Tensor:
        """Without waiting for the device. It spoils the results, whose memory others will get."""
        share, whole, weight = self.exercise.share, self._whole, self.exercise.weight
        expected = [share(whole @ weight, 2)]
        if self._a.requires_grad:
            given = self._whole_gradient
            expected += [share(given @ weight.t(), 0), share(whole.t() @ given, 1)]
        right = []
        for found, wanted in zip(self._found, expected, strict=True):
            if found.shape != wanted.shape:
                raise Mismatch(f"{self.exercise.form} gave the shape {tuple(found.shape)}")
            right.append(wanted.sub_(found.detach()).abs_().lt(0.5).all())
            found.detach().fill_(torch.nan)
        return right[0] if len(right) == 1 else torch.stack(right).all()


class Exercise:
    """One form of call. Every rank must make the same attempts in the same order."""

    def __init__(self, stage: Stage, form: Form, generator: torch.Generator) -> None:
        self.form, self._stage, self._generator = form, stage, generator
        self._precision, self._splits = PRECISIONS[form.precision], _SPLITS[form.operation]
        (rows, n, k), size, gathers = form.sizes, stage.size, form.operation == "ag"
        # An all-reduce takes any number of rows.
        self._shape = (rows * (3 if form.operation == "ar" else size), k if gathers else k * size)
        self.weight = self.draw(self._shape[1], n * size if gathers else n)
        self.b = self.own(self.weight, 1)
        self.b = self.b.t().contiguous().t() if form.transposed else self.b
        self._graph: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None
        self._attempts = 0

    def draw(self, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device=self._stage.device)
        return values.uniform_(-0.8, 0.8, generator=self._generator).round_()

    def share(self, whole: Tensor, index: int) -> Tensor:
        if (dim := self._splits[index]) is None:
            return whole
        length = whole.shape[dim] // self._stage.size
        return whole.narrow(dim, self._stage.rank * length, length)

    def own(self, whole: Tensor, index: int) -> Tensor:
        dense = torch.contiguous_format
        return self.share(whole, index).to(self._precision.source, copy=True, memory_format=dense)

    def attempt(self) -> Attempt:
        self._attempts += 1
        whole = self.draw(*self._shape)
        # So that the scales of the call before are wrong for this one.
        return Attempt(self, whole.mul_(2) if self._attempts % 2 else whole)

    def _eager(self, a: Tensor, b: Tensor) -> Tensor:
        form, group, scaling = self.form, self._stage.group, self._precision.scaling
        function = FUNCTIONS[form.operation]
        result: Tensor = function(a, b, group=group, backend=form.backend, scaling=scaling)
        return result

    def call(self, a: Tensor, b: Tensor) -> Tensor:
        if self.form.mode != "graph":
            return self._eager(a, b)
        if self._graph is None:
            static = torch.zeros_like(a)
            self._eager(static, b)
            self._graph = (*captured(lambda: self._eager(static, b)), static)
        graph, result, static = self._graph
        static.copy_(a)
        graph.replay()
        return result.clone()


class Course:
    """Makes exercises, and judges their attempts together."""

    def __init__(self, stage: Stage, seed: int = 0) -> None:
        self._stage = stage
        self._generator = torch.Generator(stage.device).manual_seed(seed)
        self.shared = random.Random(seed)  # Alike on all ranks.
        self.own = random.Random(f"{seed} {stage.rank}")

    def exercise(self, form: Form) -> Exercise:
        return Exercise(self._stage, form, self._generator)

    def verify(self, attempts: Sequence[Attempt]) -> None:
        """Only at the end, by when a result that aliased the workspace would be overwritten."""
        if self._stage.on_gpu:
            torch.cuda.synchronize()
        self._stage.finish(lambda: None)
        right = torch.stack([attempt.verdict() for attempt in attempts]).tolist()
        if not all(right):
            first = attempts[right.index(False)].exercise.form
            wrong = right.count(False)
            raise Mismatch(f"{wrong} of {len(right)} calls gave wrong results, first {first}")
