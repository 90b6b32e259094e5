"""Linear layers whose weights are split over a group."""

import math
from types import EllipsisType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from overlap.autograd.dispatch import product
from overlap.nn.ranks import Ranks
from overlap.options import Options, Scaling, check_choices
from overlap.request import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, REPLICATED


class ParallelLinear(nn.Module):
    """`in_features` and `out_features` are those of the whole layer."""

    split_dim: ClassVar[int]  # Of the weight, which is out × in as in nn.Linear.
    _functions: ClassVar[tuple[str, str]]  # With `sequence_parallel`, and without.
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: ProcessGroup | None = None,
        sequence_parallel: bool = True,
        sequence_dim: int = 0,
        backend: str | Options = "auto",
        scaling: str | Scaling | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choices(backend, scaling)
        self.in_features, self.out_features, self.ranks = in_features, out_features, Ranks.of(group)
        self.sequence_parallel, self.sequence_dim = sequence_parallel, sequence_dim
        self.backend, self.scaling = backend, scaling
        shape = [out_features, in_features]
        if shape[self.split_dim] % self.ranks.size:
            raise ValueError(
                f"{('out', 'in')[self.split_dim]}_features is {shape[self.split_dim]}, which "
                f"{self.ranks.size} ranks cannot share equally: pad it, or use overlap.dtensor"
            )
        shape[self.split_dim] //= self.ranks.size
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        )
        self.reset_parameters()

    def _own(self, whole: Tensor) -> Tensor:
        if whole.dim() <= self.split_dim:
            return whole
        return whole.tensor_split(self.ranks.size, self.split_dim)[self.ranks.rank]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Drawing the whole weight makes the shards differ even where ranks share a seed, and a
        zero bias is equal on all ranks even where they do not."""
        whole = self.weight.new_empty(self.out_features, self.in_features)
        self.weight.copy_(self._own(nn.init.kaiming_uniform_(whole, a=math.sqrt(5))))
        if self.bias is not None:
            self.bias.zero_()

    @classmethod
    def from_linear(cls, linear: nn.Linear, **keywords: Any) -> Self:
        """With a copy of this rank's part of `linear`, which must be equal on all ranks."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}: pass a torch.nn.Linear")
        sizes = linear.in_features, linear.out_features, linear.bias is not None
        layer = cls(*sizes, **{**keywords, "device": "meta"})
        for name, _ in list(layer.named_parameters()):
            whole = getattr(linear, name)
            own = layer._own(whole.detach()).clone(memory_format=torch.contiguous_format)
            own = own.to(keywords.get("device"), keywords.get("dtype"))
            layer.register_parameter(name, nn.Parameter(own, whole.requires_grad))
        return layer.train(linear.training)

    def forward(
        self,
        x: Tensor,
        *,
        backend: str | Options | None = None,
        scaling: str | Scaling | EllipsisType | None = ...,
    ) -> Tensor:
        """`backend` and `scaling` replace the layer's own for this call."""
        function, dim = self._functions[0], self.sequence_dim
        if not self.sequence_parallel:
            function, dim = self._functions[1], 0
        backend = self.backend if backend is None else backend
        scaling = self.scaling if scaling is ... else scaling
        fields = (function, self.ranks.name, backend, scaling, None, dim, False, 1.0, 1.0)
        return product(fields, (x, self.weight.t(), self.bias, None, None))[0]

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, ranks={self.ranks.size}, "
            f"sequence_parallel={self.sequence_parallel}, backend={self.backend!r}, "
            f"scaling={self.scaling!r}"
        )


class ColumnParallelLinear(ParallelLinear):
    """Gives this rank's output features for all tokens.

    Its input is this rank's tokens, or without `sequence_parallel` all of them.
    """

    split_dim = 0
    _functions = ALL_GATHER, REPLICATED


class RowParallelLinear(ParallelLinear):
    """Takes this rank's input features for all tokens.

    Its output is this rank's tokens, or without `sequence_parallel` all of them.
    """

    split_dim = 1
    _functions = REDUCE_SCATTER, ALL_REDUCE
