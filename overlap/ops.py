"""The public products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from overlap.arguments import listed_operands, source_dtype
from overlap.autograd.dispatch import dispatch
from overlap.matmul.operand import Input
from overlap.options import Options, Scaling
from overlap.quant.tensor import Copy, QuantizedTensor
from overlap.request import (
    ALL_GATHER,
    ALL_REDUCE,
    LOCAL,
    REDUCE_SCATTER,
    REPLICATED,
    Operands,
    Request,
)


def all_gather_gemm(
    a: Input,
    b: Input | Sequence[Input],
    *,
    group: ProcessGroup | str | None = None,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    out_dtype: torch.dtype | None = None,
    dim: int = 0,
    return_gathered: bool = False,
) -> Any:
    """`cat(every rank's a, dim) @ b + bias`.

    A list of weights shares one gather and gives a list of results. With `return_gathered`, returns
    the pair of the result and the gathered `a`.
    """
    operands = listed_operands(a, b, bias)
    request = Request(ALL_GATHER, group, backend, scaling, out_dtype, dim, bool(return_gathered))
    tensors, count = dispatch(request, operands), len(operands.weights)
    result = tensors[:count] if isinstance(b, (list, tuple)) else tensors[0]
    if not return_gathered:
        return result
    if len(tensors) == count + 1:
        return result, tensors[count]
    gathered = Copy(-1, tensors[count], tensors[count + 1])
    return result, QuantizedTensor.of([gathered], source_dtype(a))


def gemm_reduce_scatter(
    a: Input,
    b: Input,
    *,
    group: ProcessGroup | str | None = None,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    dim: int = 0,
) -> Tensor:
    """This rank's share, along `dim`, of `sum(every rank's a @ b) + bias`."""
    request = Request(REDUCE_SCATTER, group, backend, scaling, out_dtype, dim)
    return dispatch(request, Operands(a, [b], [bias]))[0]


def gemm_all_reduce(
    a: Input,
    b: Input,
    *,
    group: ProcessGroup | str | None = None,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    dim: int = 0,
) -> Tensor:
    """`sum(every rank's a @ b) + bias`. The result does not depend on `dim`."""
    request = Request(ALL_REDUCE, group, backend, scaling, out_dtype, dim)
    return dispatch(request, Operands(a, [b], [bias]))[0]


def replicated_gemm(
    a: Tensor,
    b: Input,
    *,
    group: ProcessGroup | str | None = None,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`a @ b + bias` for an `a` that is equal on all ranks. Its gradient is a `gemm_all_reduce`."""
    return dispatch(Request(REPLICATED, group, backend, scaling), Operands(a, [b], [bias]))[0]


def gemm(
    a: Input,
    b: Input,
    c: Input | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scaling: str | Scaling | None = None,
    *,
    out: Tensor | None = None,
    out_scale: Tensor | float | None = None,
) -> Any:
    """`alpha * a @ b + beta * c + bias`, summed in FP32.

    An FP8 `out_dtype` gives a QuantizedTensor with `.amax`. Its decoding scale is `out_scale`, or
    else comes from that amax.
    """
    request = Request(LOCAL, scaling=scaling, out_dtype=out_dtype, alpha=alpha, beta=beta)
    tensors = dispatch(request, Operands(a, [b], [bias], c, out_scale), out)
    if len(tensors) == 1:
        return tensors[0]
    data, scale, amax = tensors
    return QuantizedTensor.of([Copy(-1, data, scale)], source_dtype(a, b), amax)
