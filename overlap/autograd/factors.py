"""Brings the factors of the two backward GEMMs into the formats that those take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from overlap.arguments import Product
from overlap.backends.base import Shard, swap_runs
from overlap.formats import BLOCK
from overlap.layouts import as_rows, dense, padded, round_up
from overlap.matmul.operand import Input
from overlap.options import MXFP8, Scaling
from overlap.quant.cast import ShareAmax, cast
from overlap.quant.tensor import Copy, QuantizedTensor


def quantised(matrix: Tensor, scaling: Scaling | None, *dims: int) -> Input:
    """`matrix` for the GEMMs that sum over `dims`."""
    return cast(matrix, scaling, scaling.dtype, dims) if scaling and dims else matrix


def _can_sum_columns(weight: QuantizedTensor) -> bool:
    has_blocks = weight.scaling == "fp8" or -1 in weight.dims
    return has_blocks and len(weight.shape) == 2 and not weight.has_row_scales


class Factors:
    def __init__(self, product: Product) -> None:
        self._product, self.scaling = product, product.scaling
        self.gradient_scaling = product.scaling and product.scaling.for_gradients()
        recipe, self._dtype = product.recipe, product.source_dtype
        if self._dtype == torch.float16 and "mxfp8" in (recipe.a.scaling, recipe.b.scaling):
            self._dtype = torch.float32  # FP16 lacks MXFP8's range.

    def plain(self, operand: Input) -> Tensor:
        """Decoded. Unless it will be quantised, it gets the type of the other factors."""
        if isinstance(operand, QuantizedTensor):
            return operand.dequantize(self._dtype)
        return operand if self.scaling else operand.to(self._dtype)

    def activations(self) -> Tensor:
        return as_rows(self.plain(self._product.a))

    def turned(self, weight: Input) -> Input:
        """The right factor of the input's gradient, n × k."""
        if isinstance(weight, QuantizedTensor) and _can_sum_columns(weight):
            return weight.t()
        return quantised(as_rows(self.plain(weight).t()), self.scaling, -2)


class Tokens:
    """Lines up the rows of all ranks for a weight's gradient, which sums over them.

    No MXFP8 block may span two ranks. Where one would, each rank's rows are brought together and
    padded with zeros, in both factors.
    """

    def __init__(self, size: int, shard_rows: int, outer: int, scaling: Scaling | None) -> None:
        self._size, self._outer = size, outer
        self._padded_rows = round_up(shard_rows, BLOCK)
        self.rearranged = isinstance(scaling, MXFP8) and shard_rows // outer % BLOCK != 0
        self._shard: QuantizedTensor | None = None

    def lined_up(self, whole: Tensor, scaling: Scaling | None) -> Input:
        """The factor that this rank has for all tokens."""
        if self.rearranged:
            by_rank = swap_runs(whole, self._outer, self._size)
            whole = padded(by_rank, self._size, self._size * self._padded_rows, whole.shape[1])
        return quantised(whole, scaling, -2)

    def to_gather(self, shard: Tensor, scaling: Scaling | None, share: ShareAmax) -> list[Shard]:
        """What crosses the link of the factor that each rank has for its own tokens."""
        outer, shard = 1 if self.rearranged else self._outer, dense(shard)
        if scaling is None:
            return [Shard(shard, outer)]
        if not isinstance(scaling, MXFP8):
            self._shard = cast(shard, scaling, scaling.dtype, (-1,), share=share)
            return [Shard(dense(self._shard.data), outer)]
        shard = padded(shard, 1, self._padded_rows, shard.shape[1])
        self._shard = cast(shard, scaling, scaling.dtype, (-2,))
        return [Shard(dense(part), outer) for part in (self._shard.data, self._shard.scales)]

    def gathered(self, parts: Sequence[Tensor]) -> Input:
        """That factor, from what `to_gather` named."""
        if self._shard is None:
            return parts[0]
        scales = parts[1] if self._shard.scaling == "mxfp8" else self._shard.scales
        copy = Copy(self._shard.dims[0], parts[0], scales)
        return QuantizedTensor.of([copy], self._shard.source_dtype)
