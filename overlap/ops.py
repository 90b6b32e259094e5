"""The collective products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from overlap.arguments import check_biases, check_collective, check_product
from overlap.backends.base import Call
from overlap.backends.choice import backend_for, choose
from overlap.comm.operation import Operation
from overlap.comm.team import team_of
from overlap.matmul.local import addend
from overlap.matmul.operand import Input, canonical, made_dense, public
from overlap.options import Options, Scaling, backend_options


def all_gather_gemm(
    a: Input,
    b: Input | Sequence[Input],
    *,
    group: ProcessGroup | None = None,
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
    listed = isinstance(b, list | tuple)
    outputs, gathered = _run(
        Operation.ALL_GATHER, a, b, group, backend, scaling, bias, out_dtype, dim, return_gathered
    )
    result = outputs if listed else outputs[0]
    return (result, gathered) if return_gathered else result


def gemm_reduce_scatter(
    a: Input,
    b: Input,
    *,
    group: ProcessGroup | None = None,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    dim: int = 0,
) -> Tensor:
    """This rank's share, along `dim`, of `sum(every rank's a @ b) + bias`."""
    return _run(Operation.REDUCE_SCATTER, a, b, group, backend, scaling, bias, out_dtype, dim)[0][0]


def gemm_all_reduce(
    a: Input,
    b: Input,
    *,
    group: ProcessGroup | None = None,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    dim: int = 0,
) -> Tensor:
    """`sum(every rank's a @ b) + bias`. The result does not depend on `dim`."""
    return _run(Operation.ALL_REDUCE, a, b, group, backend, scaling, bias, out_dtype, dim)[0][0]


def weight_list(operation: Operation, b: object) -> Sequence[object]:
    return b if operation is Operation.ALL_GATHER and isinstance(b, list | tuple) else [b]


def _run(
    operation: Operation,
    a: object,
    b: object,
    group: ProcessGroup | None,
    backend: object,
    scaling: object,
    bias: object,
    out_dtype: object,
    dim: object,
    return_gathered: bool = False,
) -> tuple[list[Tensor], Input | None]:
    named, weights = backend_options(backend), weight_list(operation, b)
    product = check_product(a, weights, scaling)
    biases = check_biases(bias, product, listed=weights is b)
    team = team_of(group)
    problem, leading = check_collective(operation, product, team.size, out_dtype, dim)
    team.raise_fault()

    options = choose(team, product.device, problem, named).options
    runner = backend_for(team, product.device, options)
    if operation is Operation.ALL_GATHER:
        left = made_dense(canonical(product.a, False, product.scaling, runner.share_amax))
    else:
        left = canonical(product.a, False, product.scaling)
    rights = [canonical(weight, True, product.scaling) for weight in product.weights]
    biases = [addend(each, problem.out_dtype) for each in biases]
    outputs, gathered = runner.run(Call(problem, left, rights, biases, return_gathered), options)

    shapes = [(*leading, *weight.shape[1:]) for weight in product.weights]
    outputs = [o if o.shape == s else o.view(s) for o, s in zip(outputs, shapes, strict=True)]
    source = product.a.dtype if isinstance(product.a, Tensor) else product.a.source_dtype
    return outputs, gathered and public(gathered, leading, source)
