"""A call of one of the products, in the form that passes between the layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from overlap.comm.operation import Operation

ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = "all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce"
LOCAL = "gemm"
REPLICATED = "replicated_gemm"
COLLECTIVES = {
    ALL_GATHER: Operation.ALL_GATHER,
    REDUCE_SCATTER: Operation.REDUCE_SCATTER,
    ALL_REDUCE: Operation.ALL_REDUCE,
}


class Request(NamedTuple):
    """The arguments that are not tensors, as the caller gave them."""

    function: str
    group: Any = None
    backend: Any = "auto"
    scaling: Any = None
    out_dtype: Any = None
    dim: Any = 0
    return_gathered: bool = False
    alpha: Any = 1.0
    beta: Any = 1.0


class Operands(NamedTuple):
    """The tensors, or one value for each of them, such as its gradient."""

    a: Any
    weights: Sequence[Any]
    biases: Sequence[Any]
    c: Any = None
    out_scale: Any = None

    def flat(self) -> list[Any]:
        return [self.a, *self.weights, *self.biases, self.c, self.out_scale]

    @classmethod
    def of(cls, flat: Sequence[Any]) -> Self:
        """The way back from `flat`."""
        end = (len(flat) - 1) // 2
        return cls(flat[0], flat[1:end], flat[end:-2], flat[-2], flat[-1])
