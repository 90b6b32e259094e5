"""A product's results as a list of tensors: computed, or only shaped for a tracer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from overlap.collective import Collective
from overlap.comm.team import team_of
from overlap.formats import BLOCK, E8M0, PLAIN_TYPES
from overlap.layouts import ceil_div
from overlap.local_gemm import Gemm, shares_storage
from overlap.options import backend_options
from overlap.quant.tensor import QuantizedTensor
from overlap.request import COLLECTIVES, REPLICATED, Operands, Request
from overlap.shortcut import shortcut


def _local(request: Request, operands: Operands, out: Tensor | None = None) -> Gemm:
    if request.function == REPLICATED:  # Only backward uses these, but a mistake shows now.
        backend_options(request.backend)
        team_of(request.group)
    return Gemm(request, operands, out)


def _shapes(call: Collective) -> list[tuple[int, ...]]:
    return [(*call.leading, *weight.shape[1:]) for weight in call.product.weights]


def results(request: Request, operands: Operands, out: Tensor | None = None) -> list[Tensor]:
    """One tensor per weight; then the gathered input and its scales, or FP8 output's two."""
    flat = operands.flat()
    if out is None:
        return shortcut(compute, request, flat) or compute(request, flat)
    if (aliasing := _aliasing(out, operands)) is None or (
        others := shortcut(_fill, request, (*flat, out), aliasing)
    ) is None:
        return _local(request, operands, out).run()
    torch.autograd.graph.increment_version(out)
    return [out, *others]


def _aliasing(out: Tensor, operands: Operands) -> bool | None:
    """Whether `out` is `c`; or None if they share memory in another way, or with a factor."""
    tensors = []
    for operand in (operands.a, *operands.weights, *operands.biases):
        if isinstance(operand, QuantizedTensor):
            tensors += [part for copy in operand.copies for part in copy[1:]]
        else:
            tensors.append(operand)
    in_place = operands.c is out
    try:
        shared = shares_storage(out, tensors if in_place else (*tensors, operands.c))
    except (AttributeError, RuntimeError):  # Not a dense tensor.
        return None
    return None if shared else in_place


def _fill(fields: Sequence[Any], flat: Sequence[Any], _: object) -> list[Tensor]:
    """The results besides `out`, which comes last in `flat`."""
    return _local(Request(*fields), Operands.of(flat[:-1]), flat[-1]).run()[1:]


def compute(fields: Sequence[Any], flat: Sequence[Any], _: object = None) -> list[Tensor]:
    """`results` by the full path, from a Request's fields and the flat Operands."""
    request, operands = Request(*fields), Operands.of(flat)
    if request.function not in COLLECTIVES:
        return _local(request, operands).run()
    call = Collective(request, operands)
    outputs, gathered, _ = call.run()
    tensors = [
        o if o.shape == s else o.view(s) for o, s in zip(outputs, _shapes(call), strict=True)
    ]
    for part in gathered[:2] if gathered else ():
        if part is not None:
            tensors.append(part.view(*call.leading, part.shape[1]) if part.dim() else part)
    return tensors


def empty_results(request: Request, operands: Operands) -> list[Tensor]:
    call: Gemm | Collective
    if request.function not in COLLECTIVES:
        call = _local(request, operands)
        forms = [(call.shape, call.dtype)] + [((), torch.float32)] * 2 * (
            call.dtype not in PLAIN_TYPES
        )
    else:
        call = Collective(request, operands)
        forms = [(shape, call.problem.out_dtype) for shape in _shapes(call)]
        forms += _gathered_forms(call) if request.return_gathered else []
    return [torch.empty(shape, dtype=dtype, device=call.product.device) for shape, dtype in forms]


def _gathered_forms(call: Collective) -> list[tuple[tuple[int, ...], torch.dtype]]:
    (dtype, scaling), leading, k = call.product.recipe.a, call.leading, call.product.k
    forms = [((*leading, k), dtype)]
    if scaling == "mxfp8":
        forms.append(((*leading, ceil_div(k, BLOCK)), E8M0))
    elif scaling:
        forms.append(((*leading, 1) if call.problem.own_scales else (), torch.float32))
    return forms
