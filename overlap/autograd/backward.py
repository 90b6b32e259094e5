"""The gradients of the products, with every transfer beside a GEMM."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from overlap.arguments import check_product
from overlap.autograd import forward
from overlap.autograd.factors import Factors, Tokens, quantised
from overlap.backends.base import Shard, swap_runs
from overlap.collective import Collective
from overlap.layouts import as_rows
from overlap.matmul.operand import Input, public
from overlap.options import MXFP8
from overlap.request import (
    ALL_GATHER,
    ALL_REDUCE,
    LOCAL,
    REDUCE_SCATTER,
    REPLICATED,
    Operands,
    Request,
)
from overlap.shortcut import shortcut
from overlap.tracing import named_range

# Takes the gradient of an nn.Linear's weight in autograd's stead. It gets a function that writes
# the gradient to a tensor, or adds it if told to, and returns what autograd is to see.
Sink = Callable[[Callable[[Tensor, bool], None]], Tensor | None]


def is_transposed(weight: Tensor) -> bool:
    """Such a weight's gradient is too, so that autograd need not copy it."""
    return weight.dim() == 2 and weight.stride(0) == 1 and weight.stride(1) != 1


def gradients(
    request: Request,
    operands: Operands,
    needs: Operands,
    incoming: Sequence[Tensor],
    sink: Sink | None = None,
) -> list[Any]:
    """The gradient of each operand that `needs` marks, in their order.

    `incoming` has one gradient per weight, and then that of a plain gathered input.
    """
    flat, wanted = (*operands.flat(), *incoming), tuple(needs.flat())
    with named_range(f"overlap.{request.function}.backward"):
        taped = None if sink else shortcut(_compute, request, flat, wanted)
        return _compute(request, flat, wanted, sink) if taped is None else taped


def _compute(
    request: Request, flat: Sequence[Any], wanted: Sequence[bool], sink: Sink | None = None
) -> list[Any]:
    """`flat` holds the operands and then the incoming gradients."""
    operands, needs = Operands.of(flat[: len(wanted)]), Operands.of(wanted)
    backward = _Backward(request, operands, needs, flat[len(wanted) :], sink)
    run = {ALL_GATHER: backward.of_gather, REDUCE_SCATTER: backward.of_scatter}
    found = run.get(request.function, backward.of_local)()
    return [
        None if gradient is None else _like(gradient, operand)
        for gradient, operand, needed in zip(found.flat(), operands.flat(), wanted, strict=True)
        if needed
    ]


def _like(gradient: Tensor, operand: Tensor) -> Tensor:
    same = gradient.shape == operand.shape
    return (gradient if same else gradient.reshape(operand.shape)).to(operand.dtype)


def _column_sums(matrix: Tensor) -> Tensor:
    return matrix.sum(0, keepdim=True, dtype=torch.float32)


class _Backward:
    def __init__(
        self,
        request: Request,
        operands: Operands,
        needs: Operands,
        incoming: Sequence[Tensor],
        sink: Sink | None,
    ) -> None:
        self._request, self._operands, self._needs, self._sink = request, operands, needs, sink
        self._product = check_product(operands.a, operands.weights, request.scaling)
        self._factors = Factors(self._product)
        self._scaling = self._factors.gradient_scaling
        weights = self._product.weights
        # The last dimension of a product with a vector is implicit.
        self._incoming = [
            gradient if len(weight.shape) == 2 else gradient.unsqueeze(-1)
            for gradient, weight in zip(incoming, weights, strict=False)
        ]
        self._of_gathered = as_rows(incoming[-1]) if len(incoming) > len(weights) else None

    def _gradient(self, index: int = 0) -> Tensor:
        return as_rows(self._factors.plain(self._incoming[index]))

    def _gemm(self, a: Input, b: Input, out: Tensor, c: Tensor | None = None) -> Tensor:
        request = Request(LOCAL, scaling=self._scaling, alpha=self._request.alpha)
        return forward.results(request, Operands(a, [b], [None], c), out)[0]

    def _mirror(
        self, function: str, gradient: Tensor, weight: Input, keep: bool = False
    ) -> tuple[Request, Operands]:
        request = self._request._replace(
            function=function,
            scaling=self._scaling,
            out_dtype=self._operands.a.dtype,
            return_gathered=keep,
        )
        left, right = self._factors.plain(gradient), self._factors.turned(weight)
        return request, Operands(left, [right], [None])

    def _empty_rows(self, rows: int) -> Tensor:
        product = self._product
        return torch.empty((rows, product.k), dtype=product.source_dtype, device=product.device)

    def _weight_gradient(self, index: int, activations: Input, gradient: Input) -> Tensor | None:
        weight = self._operands.weights[index]
        transposed, shape = is_transposed(weight), (self._product.k, self._product.widths[index])
        left, right = (gradient, activations) if transposed else (activations, gradient)

        def write(total: Tensor, add: bool) -> None:
            target = total if transposed else total.t()
            self._gemm(left.t(), right, target, target if add else None)

        if self._sink:
            seen = self._sink(write)
            return None if seen is None else seen.t()
        out = self._gemm(left.t(), right, weight.new_empty(shape[::-1] if transposed else shape))
        return out.t() if transposed else out

    def _own_bias_gradients(self) -> list[Tensor | None]:
        pairs = zip(self._incoming, self._needs.biases, strict=True)
        return [_column_sums(as_rows(gradient)) if needed else None for gradient, needed in pairs]

    def of_local(self) -> Operands:
        """Also of an all-reduce, whose incoming gradient is the same on all ranks."""
        factors, needs, (weight,) = self._factors, self._needs, self._product.weights
        sums_over_ranks = self._request.function == REPLICATED
        of_a = of_weight = of_c = None
        dims = (-1,) * (needs.a and not sums_over_ranks) + (-2,) * needs.weights[0]
        gradient = quantised(self._gradient(), self._scaling, *dims)
        if needs.a and sums_over_ranks:
            of_a = forward.results(*self._mirror(ALL_REDUCE, self._incoming[0], weight))[0]
        elif needs.a:
            of_a = self._gemm(gradient, factors.turned(weight), self._empty_rows(gradient.shape[0]))
        if needs.weights[0]:
            activations = quantised(factors.activations(), factors.scaling, -2)
            of_weight = self._weight_gradient(0, activations, gradient)
        if needs.c:
            whole = self._incoming[0] if len(weight.shape) == 2 else self._incoming[0].squeeze(-1)
            summed = whole.float().sum_to_size(self._operands.c.shape)
            of_c = summed.contiguous() * self._request.beta
        return Operands(of_a, [of_weight], self._own_bias_gradients(), of_c)

    def of_gather(self) -> Operands:
        """The input is gathered again beside its gradient's GEMM, and that gradient is summed over
        ranks beside the weights' GEMMs."""
        factors, needs, weights = self._factors, self._needs, self._product.weights
        of_weights: list[Tensor | None] = [None] * len(weights)
        of_biases = self._own_bias_gradients()
        if not needs.a and not any(needs.weights):
            return Operands(None, of_weights, of_biases)
        joinable = len(weights) == 1 or self._product.recipe.b == (self._product.source_dtype, None)
        if not any(needs.weights) and self._of_gathered is None and joinable:
            return Operands(self._scattered_in_chunks(), of_weights, of_biases)
        call = Collective(self._request, self._operands)
        (backend, _), problem, size = call.backend(), call.problem, call.team.size
        tokens = Tokens(size, problem.rows, problem.outer, factors.scaling)
        both = [needed and not tokens.rearranged for needed in needs.weights]
        incoming = [
            quantised(self._gradient(index), self._scaling, *(-1,) * needs.a, *(-2,) * both[index])
            for index in range(len(weights))
        ]
        partial = self._empty_rows(problem.rows * size * needs.a)

        def multiply_for_input() -> None:
            so_far = self._of_gathered
            for gradient, weight in zip(incoming, weights, strict=True) if needs.a else ():
                so_far = self._gemm(gradient, factors.turned(weight), partial, so_far)

        def multiply_for_weights() -> None:
            for index in (index for index, needed in enumerate(needs.weights) if needed):
                gradient = incoming[index]
                if tokens.rearranged:
                    gradient = tokens.lined_up(self._gradient(index), self._scaling)
                of_weights[index] = self._weight_gradient(index, activations, gradient)

        if any(needs.weights):
            shards = tokens.to_gather(factors.activations(), factors.scaling, backend.share_amax)
            activations = tokens.gathered(backend.gather_beside(shards, multiply_for_input))
        else:
            multiply_for_input()
        if not needs.a:
            multiply_for_weights()
            return Operands(None, of_weights, of_biases)
        partial = swap_runs(partial, problem.outer, size)
        return Operands(
            backend.scatter_beside(partial, multiply_for_weights), of_weights, of_biases
        )

    def _scattered_in_chunks(self) -> Tensor:
        """With frozen weights there is no second GEMM, so the sum hides behind the first."""
        gradient, weight = self._incoming[0], self._product.weights[0]
        if len(self._incoming) > 1:
            gradient = torch.cat(self._incoming, -1)
            plain = map(self._factors.plain, self._product.weights)
            weight = torch.cat([as_rows(each.t()) for each in plain]).t()
        return forward.results(*self._mirror(REDUCE_SCATTER, gradient, weight))[0]

    def of_scatter(self) -> Operands:
        """One all-gather feeds the input's GEMM, and brings what the weight and bias need."""
        factors, needs, (weight,) = self._factors, self._needs, self._product.weights
        call = Collective(self._request, self._operands)
        (backend, _), problem, size = call.backend(), call.problem, call.team.size
        tokens = Tokens(size, problem.rows // size, problem.outer, factors.scaling)
        # MXFP8 needs the gradient again, with blocks along the tokens.
        shared = needs.a and needs.weights[0] and not isinstance(self._scaling, MXFP8)
        cargo = []
        if needs.weights[0] and not shared:
            cargo += tokens.to_gather(self._gradient(), self._scaling, backend.share_amax)
        if needs.biases[0]:
            cargo.append(Shard(_column_sums(as_rows(self._incoming[0])), 1))
        of_a = of_weight = gathered = None
        if needs.a:
            mirror = self._mirror(ALL_GATHER, self._incoming[0], weight, keep=shared)
            (of_a,), gathered, arrived = Collective(*mirror).run(cargo)
        else:
            arrived = backend.gather_beside(cargo, lambda: None)
        if needs.weights[0]:
            leading = (math.prod(self._product.a.shape[:-1]),)
            gradient = (
                public(gathered, leading, weight.dtype) if gathered else tokens.gathered(arrived)
            )
            activations = tokens.lined_up(factors.activations(), factors.scaling)
            of_weight = self._weight_gradient(0, activations, gradient)
        return Operands(of_a, [of_weight], [arrived[-1].sum(0) if needs.biases[0] else None])
