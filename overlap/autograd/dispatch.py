"""Sends a call the shortest way that serves it: straight, through autograd, or as an operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from overlap.arguments import check_kinds
from overlap.autograd import forward
from overlap.autograd.backward import Sink
from overlap.autograd.operators import EagerProduct
from overlap.autograd.packing import pack, pack_request
from overlap.formats import PLAIN_TYPES
from overlap.local_gemm import check_out
from overlap.quant.quantize import checked_scale
from overlap.request import Operands, Request
from overlap.shortcut import shortcut
from overlap.tracing import is_traced, named_range


def _lowered(operand: Any) -> Any:
    if not isinstance(operand, Tensor) or operand.dtype not in PLAIN_TYPES or operand.is_meta:
        return operand
    kind = operand.device.type
    return (
        operand.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else operand
    )


def autocast(request: Request, operands: Operands) -> Operands:
    """As torch.matmul does, except that weights are quantised from all of their digits."""
    if not torch._C._is_any_autocast_enabled():
        return operands
    a, weights, *others = operands
    if request.scaling is None:
        weights = [_lowered(weight) for weight in weights]
    return Operands(_lowered(a), weights, *others)


def product(fields: Sequence[Any], flat: Sequence[Any]) -> list[Tensor]:
    """`dispatch` from a Request's fields and the flat Operands, which are quicker to make."""
    if profiler._is_profiler_enabled:  # Even an idle range would show in a small call's time.
        with named_range(f"overlap.{fields[0]}"):
            return _product(fields, flat)
    return _product(fields, flat)


def _product(fields: Sequence[Any], flat: Sequence[Any]) -> list[Tensor]:
    if forward_ad._current_level < 0 and not torch._C._is_any_autocast_enabled():
        results = shortcut(forward.compute, fields, flat)
        if results is not None:
            return results
    return dispatch(Request(*fields), Operands.of(flat))


def dispatch(
    request: Request, operands: Operands, out: Tensor | None = None, sink: Sink | None = None
) -> list[Tensor]:
    """The tensors of `forward.results`. A traced call ignores `sink`."""
    if out is None:
        operands = autocast(request, operands)
    tensors = [each for each in (*operands.flat(), out) if isinstance(each, Tensor)]
    traced = is_traced(tensors)
    differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if not traced and not differentiated and forward_ad._current_level < 0:
        return forward.results(request, operands, out)

    check_kinds(operands)
    if operands.out_scale is not None:
        scale = checked_scale(operands.out_scale, "out_scale", operands.a.device)
        operands = Operands(*operands[:-1], scale)
    if out is not None:
        if differentiated:
            raise ValueError("out= cannot carry a gradient: drop it, or call under torch.no_grad()")
        request = Request(*request[:4], check_out(out, request.out_dtype, operands), *request[5:])
    tensors, layout = pack(operands)
    if traced:
        operator = getattr(torch.ops.overlap, request.function)
        results: list[Tensor] = operator(tensors, layout, *pack_request(request))
    else:
        results = list(EagerProduct.apply(request, operands, sink, *tensors))
    return results if out is None else [out.copy_(results[0]), *results[1:]]
