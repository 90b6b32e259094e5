"""What the modules of a parallelized model compute.

From the first decoder layer to the final norm, each rank holds its share of the sequence, padded so
that all shares are equal. Attention and everything outside see the true length.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from overlap.dtensor.linear import local
from overlap.dtensor.shared import forward_with, projected
from overlap.huggingface.inspection import QKV
from overlap.layouts import ceil_div
from overlap.nn.ranks import Gather, Ranks, Split, Sum, SumGradient, resized

SEQUENCE = 1


def embedding(module: nn.Embedding, ranks: Ranks, input: Tensor) -> Any:
    """Each rank looks up the tokens in its part of the vocabulary."""
    weight, count = local(module.weight), module.num_embeddings
    start = ranks.rank * ceil_div(count, ranks.size)
    own = input - start
    # A token outside the vocabulary is left to fail, as it does in the unsharded model.
    foreign = ((own < 0) | (own >= len(weight))) & (input >= 0) & (input < count)
    padding = module.padding_idx
    padding = (
        padding - start if padding is not None and 0 <= padding - start < len(weight) else None
    )
    rows = functional.embedding(own.masked_fill(foreign, 0), weight, padding)
    return Sum.apply(rows.masked_fill(foreign.unsqueeze(-1), 0), ranks)


def norm(module: nn.Module, ranks: Ranks, hidden_states: Tensor) -> Any:
    """It sees only this rank's tokens, or heads."""
    weight = SumGradient.apply(local(module.weight), ranks)
    return forward_with(module, {"weight": weight}, hidden_states)


def replicated_linear(module: nn.Linear, input: Tensor) -> Tensor:
    return functional.linear(input, local(module.weight), local(module.bias))


def attention(
    module: Any, hidden_states: Tensor, position_embeddings: Any, *args: Any, **kwargs: Any
) -> Any:
    length = position_embeddings[0].shape[-2]
    padded_length = hidden_states.shape[SEQUENCE] * module.o_proj.sharding.ranks.size
    placeholder, layers = projected(module, QKV, hidden_states, length)
    layers["o_proj"] = lambda heads: module.o_proj(resized(heads, SEQUENCE, padded_length))
    return forward_with(module, layers, placeholder, position_embeddings, *args, **kwargs)


def split_input(ranks: Ranks, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return Split.apply(args[0], SEQUENCE, ranks), *args[1:]


def gather_outputs(
    ranks: Ranks, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any
) -> Any:
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[4:5])
    length = next(each for each in inputs if each is not None).shape[SEQUENCE]

    def gathered(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple([gathered(each) for each in value])
        is_share = isinstance(value, Tensor) and value.dim() == 3  # Attention weights have four.
        return Gather.apply(value, SEQUENCE, ranks, length) if is_share else value

    if isinstance(outputs, tuple):
        return gathered(outputs)
    return type(outputs)(**{name: gathered(value) for name, value in outputs.items()})
