"""One gather for all the projections of a block that read its input."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from overlap.dtensor.linear import ColwiseLinear, gather_and_project
from overlap.nn.ranks import resized


class Overlay:
    """A module as its own forward sees it, with some attributes replaced for one call.

    The module itself does not change, which recomputation and torch.compile both need.
    """

    def __init__(self, module: nn.Module, replaced: Mapping[str, Any]) -> None:
        object.__setattr__(self, "_overlaid", (module, replaced))

    def __getattr__(self, name: str) -> Any:
        module, replaced = self._overlaid
        return replaced[name] if name in replaced else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._overlaid[0], name, value)


def forward_with(module: nn.Module, replaced: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(Overlay(module, replaced), *args, **kwargs)


def _is_hooked(layer: nn.Module) -> bool:
    hooks = (layer._forward_hooks, layer._forward_pre_hooks)
    return any(len(each) > 0 for each in (*hooks, layer._backward_hooks, layer._backward_pre_hooks))


def _answer(name: str, placeholder: Tensor, output: Tensor, given: Tensor) -> Tensor:
    if given is not placeholder:
        raise ValueError(
            f"{name} shares a gather of its block's input, but was given something else"
        )
    return output


def projected(
    block: nn.Module, names: Sequence[str], x: Tensor, length: int | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """A placeholder for the first `length` gathered tokens, and what stands in for each layer.

    The block takes its shapes from the placeholder, whose elements are NaN and hold no memory.
    """
    layers = [getattr(block, name) for name in names]
    for name, layer in zip(names, layers, strict=True):
        if not isinstance(layer, ColwiseLinear) or layer.sequence_dim(x) is None:
            raise TypeError(
                f"{type(block).__name__}.{name} is a {type(layer).__name__}: to share a gather it "
                "must be a bare nn.Linear with overlap's ColwiseParallel, and its input sharded "
                "along the sequence"
            )
    first, dim = layers[0].sharding, layers[0].sequence_dim(x)
    # Hooks, such as FSDP's on one layer, run only if that layer is called.
    if all(
        each.sharding.keywords() == first.keywords() and not _is_hooked(each) for each in layers
    ):
        outputs = gather_and_project(layers, x)
    else:
        outputs = [layer(x) for layer in layers]
    if length is not None:
        outputs = [resized(output, dim, length) for output in outputs]
    nan = torch.full((), math.nan, dtype=x.dtype, device=x.device)
    placeholder = nan.expand(*outputs[0].shape[:-1], x.shape[-1])
    pairs = zip(names, outputs, strict=True)
    return placeholder, {name: partial(_answer, name, placeholder, out) for name, out in pairs}


def _forward(block: nn.Module, names: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    if not args:
        raise TypeError(
            f"pass the input of {type(block).__name__} as its first positional argument"
        )
    placeholder, layers = projected(block, names, args[0])
    return forward_with(block, layers, placeholder, *args[1:], **kwargs)


class SharedGather(ParallelStyle):
    """For a block whose first argument is read only by the named children, such as q, k and v.

    Each of those needs `ColwiseParallel` with the sequence sharded in `input_layouts`.
    """

    def __init__(self, *names: str) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(
                f'names is {names!r}: pass the children\'s, as in SharedGather("w1", "w3")'
            )
        self.names = names

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name in self.names:
            module.get_submodule(name)
        module.forward = partial(_forward, module, self.names)
        return module
