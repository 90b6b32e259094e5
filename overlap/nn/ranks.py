"""Differentiable collectives that have no GEMM to hide behind."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from overlap.comm.team import team_of
from overlap.layouts import ceil_div

_collectives = torch.ops._c10d_functional


class Ranks(NamedTuple):
    """A process group as a module keeps it. Unlike the group itself, this can be copied."""

    name: str
    size: int
    rank: int

    @classmethod
    def of(cls, group: ProcessGroup | None) -> Self:
        if not torch.compiler.is_compiling():
            group = team_of(group).group  # For its clear errors.
        group = torch.distributed.group.WORLD if group is None else group
        assert group is not None
        return cls(group.group_name, group.size(), group.rank())


def resized(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Cut short along `dim`, or continued with zeros."""
    if length == tensor.shape[dim]:
        return tensor
    if length < tensor.shape[dim]:
        return tensor.narrow(dim, 0, length)
    after = tensor.dim() - 1 - dim % tensor.dim()
    return pad(tensor, (0, 0) * after + (0, length - tensor.shape[dim]))


def summed(tensor: Tensor, ranks: Ranks) -> Tensor:
    total = _collectives.all_reduce(tensor.contiguous(), "sum", ranks.name)
    return _collectives.wait_tensor(total)  # type: ignore[no-any-return]


def _own_share(whole: Tensor, dim: int, ranks: Ranks) -> Tensor:
    share = ceil_div(whole.shape[dim], ranks.size)
    own = resized(whole, dim, share * ranks.size).narrow(dim, share * ranks.rank, share)
    return own.clone(memory_format=torch.contiguous_format)


def _all_shares(share: Tensor, dim: int, ranks: Ranks, length: int) -> Tensor:
    stacked = _collectives.all_gather_into_tensor(share.contiguous()[None], ranks.size, ranks.name)
    shares = _collectives.wait_tensor(stacked).unbind()
    step = share.shape[dim]
    kept = [min(step, max(0, length - rank * step)) for rank in range(ranks.size)]
    return torch.cat([each.narrow(dim, 0, n) for each, n in zip(shares, kept, strict=True)], dim)


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int, ranks: Ranks) -> Tensor:
        ctx.dim, ctx.ranks, ctx.length = dim, ranks, whole.shape[dim]
        return _own_share(whole, dim, ranks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _all_shares(gradient, ctx.dim, ctx.ranks, ctx.length), None, None


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, dim: int, ranks: Ranks, length: int) -> Tensor:
        ctx.dim, ctx.ranks = dim, ranks
        return _all_shares(share, dim, ranks, length)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _own_share(gradient, ctx.dim, ctx.ranks), None, None, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summand: Tensor, ranks: Ranks) -> Tensor:
        return summed(summand, ranks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicated: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return replicated.view_as(replicated)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.ranks), None
