"""Entering and leaving a sequence-parallel region, and the replicated parameters inside it."""

from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from overlap.layouts import ceil_div
from overlap.nn.linear import ParallelLinear
from overlap.nn.ranks import Gather, Ranks, Split, summed


def split_sequence(x: Tensor, dim: int = 0, group: ProcessGroup | None = None) -> Tensor:
    """This rank's share of an `x` that is equal on all ranks. Zeros fill up the last shares."""
    share: Tensor = Split.apply(x, dim, Ranks.of(group))
    return share


def gather_sequence(
    x: Tensor, dim: int = 0, group: ProcessGroup | None = None, length: int | None = None
) -> Tensor:
    """All ranks' shares, up to `length`. What follows must be the same on every rank."""
    ranks = Ranks.of(group)
    if length is None:
        length = x.shape[dim] * ranks.size
    elif ceil_div(length, ranks.size) != x.shape[dim]:
        raise ValueError(
            f"length is {length}, but {ranks.size} shares of {x.shape[dim]} did not come from "
            "that: pass the length that split_sequence was given"
        )
    whole: Tensor = Gather.apply(x, dim, ranks, length)
    return whole


def _hook_parameters(ranks: Ranks, module: Module, _: object = None) -> None:
    for parameter in module.parameters(recurse=False):
        if parameter.requires_grad and not hasattr(parameter, "gradient_is_summed"):
            if torch.compiler.is_compiling():
                raise RuntimeError(
                    "a parameter was replaced or unfrozen after overlap.nn.sum_gradients: call "
                    "that again before the compiled model"
                )
            parameter.register_hook(partial(summed, ranks=ranks))
            parameter.gradient_is_summed = True  # type: ignore[attr-defined]


def sum_gradients[AnyModule: Module](
    module: AnyModule, group: ProcessGroup | None = None
) -> AnyModule:
    """Sums over ranks the gradients of a module that sees only this rank's tokens, such as a norm.

    Parallel layers inside it are left alone, since their gradients are whole already.
    """
    hook = partial(_hook_parameters, Ranks.of(group))
    for each in module.modules():
        if not isinstance(each, ParallelLinear) and list(each.parameters(recurse=False)):
            hook(each)
            each.register_forward_pre_hook(hook)  # to_empty, deepcopy and FSDP replace parameters.
    return module
