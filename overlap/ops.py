"""The public products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from overlap.arguments import listed_operands, source_dtype
from overlap.autograd.dispatch import dispatch, product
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
    fields = (ALL_GATHER, group, backend, scaling, out_dtype, dim, bool(return_gathered), 1.0, 1.0)
    result: Tensor | list[Tensor]
    if isinstance(b, (list, tuple)):
        tensors, count = product(fields, listed_operands(a, b, bias).flat()), len(b)
        result = tensors[:count]
    else:
        tensors, count = product(fields, (a, b, bias, None, None)), 1
        result = tensors[0]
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
    fields = (REDUCE_SCATTER, group, backend, scaling, out_dtype, dim, False, 1.0, 1.0)
    return product(fields, (a, b, bias, None, None))[0]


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
    fields = (ALL_REDUCE, group, backend, scaling, out_dtype, dim, False, 1.0, 1.0)
    return product(fields, (a, b, bias, None, None))[0]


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
    fields = (REPLICATED, group, backend, scaling, None, 0, False, 1.0, 1.0)
    return product(fields, (a, b, bias, None, None))[0]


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
    fields = (LOCAL, None, "auto", scaling, out_dtype, 0, False, alpha, beta)
    flat = (a, b, bias, c, out_scale)
    if out is None:
        tensors = product(fields, flat)
    else:
        tensors = dispatch(Request(*fields), Operands.of(flat), out)
    if len(tensors) == 1:
        return tensors[0]
    data, scale, amax = tensors
    return QuantizedTensor.of([Copy(-1, data, scale)], source_dtype(a, b), amax)
