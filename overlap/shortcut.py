"""Finds a call's tape by the call's signature. Every line here counts in a small call's time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from overlap.comm.team import team_of
from overlap.layouts import ALIGNMENT
from overlap.plan.tape import Tapes
from overlap.quant.tensor import QuantizedTensor
from overlap.request import LOCAL

# Takes the fields of a Request, the operands, and any `extra`.
Compute = Callable[[Any, Any, Any], list[Tensor]]

_local_tapes = Tapes()


def _describe(
    operands: Sequence[Any], key: list[Any], inputs: list[Tensor], addresses: list[int]
) -> bool:
    """Extends the three lists, unless an operand needs autograd, an operator or an error."""
    differentiates = is_grad_enabled()
    for operand in operands:
        if operand is None:
            key.append(None)
        elif (kind := type(operand)) is Tensor or kind is Parameter:
            if differentiates and operand.requires_grad:
                return False
            address, dtype = operand.data_ptr(), operand.dtype
            key += (dtype, operand.device, operand.shape, operand.stride(), address % ALIGNMENT)
            if dtype is torch.float32 and operand.dim():  # A scale is not multiplied.
                key.append(torch.backends.cuda.matmul.fp32_precision)
            inputs.append(operand)
            addresses.append(address)
        elif kind is QuantizedTensor:
            key += (kind, operand.source_dtype, len(operand.copies))
            for copy in operand.copies:
                key.append(copy.dim)
                if not _describe(copy[1:], key, inputs, addresses):
                    return False
        else:
            return False
    return True


def shortcut(
    compute: Compute, request: Sequence[Any], operands: Sequence[Any], extra: Any = None
) -> list[Tensor] | None:
    """What `compute` gives, from a tape if there is one; or None if the call has no signature.

    Besides on `extra`, the decisions of `compute` may only depend on the request and on the
    operands' layouts.
    """
    if is_compiling() or _len_torch_dispatch_stack():
        return None
    function, group, backend, scaling, out_dtype, dim, return_gathered, alpha, beta = request
    # A value of the wrong type may equal a right one, as 0.0 equals 0.
    parts: list[Any] = [
        compute,
        extra,
        function,
        out_dtype,
        return_gathered,
        backend,
        type(backend),
        scaling,
        type(scaling),
        dim,
        type(dim),
    ]
    inputs: list[Tensor] = []
    addresses: list[int] = []
    try:
        if not _describe(operands, parts, inputs, addresses):
            return None
        if function == LOCAL:
            tapes = _local_tapes
            parts += (alpha, type(alpha), beta, type(beta))
        else:
            tapes = team_of(group).tapes
        key = tuple(parts)
        tape = tapes.find(key)
    except (TypeError, ValueError, RuntimeError):
        return None  # The full checks have the message for such an argument.
    if tape is not None and (results := tape.play(addresses)) is not None:
        return results
    return tapes.learn(key, inputs, partial(compute, request, operands, extra))
