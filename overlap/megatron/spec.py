"""Puts the overlapped layers into a Megatron-Core spec."""

import copy
import dataclasses
from functools import partial
from typing import Any

from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.tensor_parallel import layers as stock

from overlap.megatron.layers import ColumnParallelLinear, RowParallelLinear
from overlap.options import Options, Scaling, check_choices


class Norm:
    """Builds the torch norm that Megatron uses without apex, but allows sequence parallelism."""

    def __new__(cls, config: Any, *args: Any, **kwargs: Any) -> Any:
        relaxed = copy.copy(config)
        relaxed.sequence_parallel = False
        norm = WrappedTorchNorm(relaxed, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # Megatron sums its gradient.
        return norm


def convert_spec[Spec](
    spec: Spec,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    *,
    gradient_accumulation_fusion: bool = False,
) -> Spec:
    """A copy of a layer's or a block's spec, in which the linear layers overlap.

    `gradient_accumulation_fusion` turns that on for these layers alone. In the config it would also
    reach Megatron's output layer, which needs apex for it.
    """
    check_choices(backend, scaling)
    # Megatron builds some submodules from a class alone, so the choices have to be in one.
    choices = {"backend": backend, "scaling": scaling, "always_fuses": gradient_accumulation_fusion}
    linears: dict[type, type] = {
        stock.ColumnParallelLinear: type("ColumnParallelLinear", (ColumnParallelLinear,), choices),
        stock.RowParallelLinear: type("RowParallelLinear", (RowParallelLinear,), choices),
    }
    replaced: set[type] = set()

    def convert(node: Any) -> Any:
        if isinstance(node, type):
            replaced.update({node} & linears.keys())
            return Norm if node is WrappedTorchNorm else linears.get(node, node)
        if type(node) in (list, tuple):
            return type(node)(map(convert, node))
        if type(node) is dict:
            return {key: convert(value) for key, value in node.items()}
        if isinstance(node, partial):
            return partial(convert(node.func), *convert(node.args), **convert(node.keywords))
        if dataclasses.is_dataclass(node) and not hasattr(node, "tensor_model_parallel_size"):
            node = copy.copy(node)
            vars(node).update(convert(vars(node)))
        return node

    converted: Spec = convert(spec)
    if len(replaced) < len(linears):
        raise ValueError(
            "the spec lacks Megatron's own ColumnParallelLinear and RowParallelLinear. Transformer "
            "Engine's cannot be converted: start from get_gpt_layer_local_spec()"
        )
    return converted
