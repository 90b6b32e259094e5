"""The products as torch operators, and as an autograd function that eager calls reach sooner."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from overlap.autograd import forward
from overlap.autograd.backward import Sink, gradients, is_transposed
from overlap.autograd.packing import REQUEST_SCHEMA, pack, pack_request, unpack, unpack_request
from overlap.formats import PLAIN_TYPES
from overlap.request import COLLECTIVES, LOCAL, REPLICATED, Operands, Request
from overlap.tracing import is_traced


def _stand_in(tensor: Tensor) -> Tensor:
    """Has the shape and type, and holds no memory."""
    return tensor.new_empty(()).expand(tensor.shape)


def save(ctx: Any, request: Request, operands: Operands, outputs: Sequence[Tensor]) -> None:
    """Keeps the weights, and this rank's own `a` if their gradients need it."""
    flat = operands.flat()
    ctx.needs = needs = [isinstance(each, Tensor) and each.requires_grad for each in flat]
    count = len(operands.weights)
    kept = range(0 if any(needs[1 : 1 + count]) else 1, 1 + count)
    slim = [
        _stand_in(each) if isinstance(each, Tensor) and index not in kept else each
        for index, each in enumerate(flat)
    ]
    tensors, ctx.layout = pack(Operands.of(slim))
    ctx.save_for_backward(*tensors)
    ctx.request = request

    gathered_plain = len(outputs) == count + 1 and needs[0]
    differentiable = (count + gathered_plain) * (outputs[0].dtype in PLAIN_TYPES)
    ctx.forms = [(output.shape, output.dtype) for output in outputs[:differentiable]]
    ctx.mark_non_differentiable(*outputs[differentiable:])
    ctx.set_materialize_grads(False)


def _is_absent(gradient: Tensor | None) -> bool:
    """Some of torch's formulas give zeros that have no memory."""
    return gradient is None or gradient._is_zerotensor()


def _input_gradients(
    ctx: Any, given: Sequence[Tensor | None], sink: Sink | None = None
) -> list[Tensor | None]:
    tensors = list(ctx.saved_tensors)
    # An unused result still takes part, since another rank may have used its own.
    incoming: list[Any] = [
        tensors[0].new_zeros(shape, dtype=dtype) if _is_absent(gradient) else gradient
        for gradient, (shape, dtype) in zip(given, ctx.forms, strict=False)
    ]
    operands, request = unpack(tensors, ctx.layout), ctx.request
    if is_traced([*tensors, *incoming]):
        arguments = (tensors, incoming, ctx.needs, request.function, ctx.layout)
        found = iter(_backward(*arguments, *pack_request(request)))
    else:
        found = iter(gradients(request, operands, Operands.of(ctx.needs), incoming, sink))
    wanted = {id(each) for each, needed in zip(operands.flat(), ctx.needs, strict=True) if needed}
    return [next(found) if id(tensor) in wanted else None for tensor in tensors]


class EagerProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, request: Request, operands: Operands, sink: Sink | None, *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.sink = sink
        # Autograd would refuse to let a view be changed in place.
        outputs = tuple(each.detach() for each in forward.results(request, operands))
        save(ctx, request, operands, outputs)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *_input_gradients(ctx, given, ctx.sink)


def _run(function: str, tensors: list[Tensor], layout: str, *request: Any) -> list[Tensor]:
    outputs = forward.results(unpack_request(function, *request), unpack(tensors, layout))
    return [output.contiguous().detach() for output in outputs]


def _shape(function: str, tensors: list[Tensor], layout: str, *request: Any) -> list[Tensor]:
    return forward.empty_results(unpack_request(function, *request), unpack(tensors, layout))


def _set_up(function: str, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, layout, *request = inputs
    ctx.constants = len(inputs) - 1
    save(ctx, unpack_request(function, *request), unpack(tensors, layout), output)


def _differentiate(ctx: Any, given: list[Tensor | None]) -> tuple[Any, ...]:
    return _input_gradients(ctx, given), *[None] * ctx.constants


def _register(function: str) -> None:
    schema = f"(Tensor[] tensors, str layout, {REQUEST_SCHEMA}) -> Tensor[]"
    operator = torch.library.custom_op(
        f"overlap::{function}", partial(_run, function), mutates_args=(), schema=schema
    )
    operator.register_fake(partial(_shape, function))
    operator.register_autograd(_differentiate, setup_context=partial(_set_up, function))


for _function in (*COLLECTIVES, LOCAL, REPLICATED):
    _register(_function)


# One operator for all gradients, since each transfer hides behind another gradient's GEMM.
@torch.library.custom_op(
    "overlap::backward",
    mutates_args=(),
    schema="(Tensor[] tensors, Tensor[] incoming, bool[] needs, str function, str layout, "
    f"{REQUEST_SCHEMA}) -> Tensor[]",
)
def _backward(
    tensors: list[Tensor],
    incoming: list[Tensor],
    needs: list[bool],
    function: str,
    layout: str,
    *request: Any,
) -> list[Tensor]:
    operands = unpack(tensors, layout)
    return gradients(unpack_request(function, *request), operands, Operands.of(needs), incoming)


@_backward.register_fake
def _empty_gradients(
    tensors: list[Tensor], _: list[Tensor], needs: list[bool], __: str, layout: str, *request: Any
) -> list[Tensor]:
    operands = unpack(tensors, layout)
    weights = range(1, 1 + len(operands.weights))
    return [
        each.new_empty(each.shape[::-1]).t()
        if index in weights and is_transposed(each)
        else each.new_empty(each.shape)
        for index, each in enumerate(operands.flat())
        if needs[index]
    ]
