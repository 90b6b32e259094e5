"""Turns a call into the tensors, numbers and strings that an operator takes, and back.

torch.compile traces the way there, so that part stays simple.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from overlap.formats import type_name
from overlap.options import backend_options, from_text, scaling_options, to_text
from overlap.quant.tensor import Copy, QuantizedTensor
from overlap.request import Operands, Request

REQUEST_SCHEMA = (
    "str group, str backend, str scaling, ScalarType? out_dtype, int dim, bool return_gathered, "
    "float alpha, float beta"
)


def pack(operands: Operands) -> tuple[list[Tensor], str]:
    """The layout has a word for each operand: "none", "plain", or such as "bfloat16/-1/-2s"."""
    tensors, words = [], []
    for operand in operands.flat():
        if isinstance(operand, QuantizedTensor):
            copies = operand.copies
            tensors += [part for copy in copies for part in copy[1:] if part is not None]
            forms = [f"{copy.dim}{'' if copy.swizzled is None else 's'}" for copy in copies]
            words.append("/".join([type_name(operand.source_dtype), *forms]))
        else:
            tensors += [] if operand is None else [operand]
            words.append("none" if operand is None else "plain")
    return tensors, " ".join(words)


def unpack(tensors: Sequence[Tensor], layout: str) -> Operands:
    rest = iter(tensors)

    def operand(word: str) -> Tensor | QuantizedTensor | None:
        if word in ("none", "plain"):
            return next(rest) if word == "plain" else None
        source, *forms = word.split("/")
        copies = [
            Copy(int(form[:2]), next(rest), next(rest), next(rest) if form[2:] else None)
            for form in forms
        ]
        return QuantizedTensor.of(copies, getattr(torch, source))

    return Operands.of([operand(word) for word in layout.split()])


def pack_request(request: Request) -> tuple[Any, ...]:
    """All but the function, as in REQUEST_SCHEMA."""
    _, group, backend, scaling, *numbers = request
    return (
        "" if group is None else group if isinstance(group, str) else group.group_name,
        to_text(backend_options(backend)),
        to_text(None if scaling is None else scaling_options(scaling)),
        *numbers,
    )


def unpack_request(function: str, group: str, backend: str, scaling: str, *numbers: Any) -> Request:
    return Request(
        function, group or None, from_text(backend) or "auto", from_text(scaling), *numbers
    )
