"""What an nn.Linear with DTensor parameters computes once a style is applied.

DTensor shards as torch.chunk does, so the last shards may be short. They are padded with zeros.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from overlap.layouts import ceil_div
from overlap.nn.ranks import Ranks, resized
from overlap.ops import all_gather_gemm, gemm, gemm_all_reduce, gemm_reduce_scatter, replicated_gemm
from overlap.options import Options, Scaling


class Sharding(NamedTuple):
    ranks: Ranks
    input_layout: Placement
    output_layout: Placement
    use_local_output: bool
    backend: str | Options
    scaling: str | Scaling | None

    def keywords(self) -> dict[str, Any]:
        return {"group": self.ranks.name, "backend": self.backend, "scaling": self.scaling}

    def padded(self, shard: Tensor, dim: int, whole: int) -> Tensor:
        return resized(shard, dim, ceil_div(whole, self.ranks.size))

    def trimmed(self, shard: Tensor, dim: int, whole: int) -> Tensor:
        step = shard.shape[dim]
        if step * self.ranks.size == whole:
            return shard
        return resized(shard, dim, min(step, max(0, whole - self.ranks.rank * step))).contiguous()


def local(parameter: Any, gradient: Placement | None = None) -> Any:
    """Read afresh on every call, since FSDP swaps parameters."""
    if parameter is None:
        return None
    return parameter.to_local(grad_placements=None if gradient is None else [gradient])


def _sharded_dim(layout: Placement, dimensions: int) -> int | None:
    return layout.dim % dimensions if isinstance(layout, Shard) else None


def _sequence_dim(layout: Placement, dimensions: int) -> int | None:
    dim = _sharded_dim(layout, dimensions)
    return None if dim == dimensions - 1 else dim


class _ShardedLinear(nn.Linear):
    sharding: Sharding

    @property
    def mesh(self) -> DeviceMesh:
        weight: Any = self.weight
        mesh: DeviceMesh = weight.device_mesh
        return mesh

    def as_dtensor(self, x: Tensor) -> DTensor:
        if isinstance(x, DTensor):
            return x
        return DTensor.from_local(x, self.mesh, [self.sharding.input_layout], run_check=False)

    def delivered(self, own: Tensor, layout: Placement, length: int = 0) -> Tensor:
        """In the output layout. `length` is that of the whole along a sharded dimension."""
        sharding, dimensions, sizes = self.sharding, own.dim(), {}
        dim, wanted = _sharded_dim(layout, dimensions), sharding.output_layout
        if dim is not None and length % sharding.ranks.size:
            own = sharding.trimmed(own, dim, length)
            shape = (*own.shape[:dim], length, *own.shape[dim + 1 :])
            whole = torch.empty(shape, device="meta")
            sizes = {"shape": whole.shape, "stride": whole.stride()}
        arrived = layout == wanted if dim is None else dim == _sharded_dim(wanted, dimensions)
        if arrived and sharding.use_local_output:
            return own
        result = DTensor.from_local(own, self.mesh, [layout], run_check=False, **sizes)  # type: ignore[arg-type]
        result = result if arrived else result.redistribute(placements=[wanted])
        return result.to_local() if sharding.use_local_output else result

    def extra_repr(self) -> str:
        _, given, wanted, _, backend, scaling = self.sharding
        return f"{super().extra_repr()}, {given} -> {wanted}, {backend=}, {scaling=}"


class ColwiseLinear(_ShardedLinear):
    def forward(self, input: Tensor) -> Tensor:
        sharding = self.sharding
        if self.sequence_dim(input) is not None:
            return gather_and_project([self], input)[0]
        weight, bias = self.operands()
        if not isinstance(input, DTensor) and sharding.input_layout == Replicate():
            own = replicated_gemm(input, weight, bias=bias, **sharding.keywords())
        else:
            # Whatever gathered the input sums its gradient, once for all layers that read it.
            whole = self.as_dtensor(input)
            if whole.placements != (Replicate(),):
                whole = whole.redistribute(placements=[Replicate()])
            own = gemm(local(whole, Partial()), weight, bias=bias, scaling=sharding.scaling)
        return self.delivered(own, Shard(own.dim() - 1), self.out_features)

    def sequence_dim(self, x: Tensor) -> int | None:
        layout = x.placements[0] if isinstance(x, DTensor) else self.sharding.input_layout
        return _sequence_dim(layout, x.dim())

    def operands(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = (
            each if each is None else self.sharding.padded(local(each), 0, self.out_features)
            for each in (self.weight, self.bias)
        )
        assert weight is not None
        return weight.t(), bias


def gather_and_project(layers: Sequence[ColwiseLinear], x: Tensor) -> list[Tensor]:
    """Each layer's output, from one gather of the sequence-sharded `x`."""
    sharding, dim = layers[0].sharding, layers[0].sequence_dim(x)
    assert dim is not None
    length = x.shape[dim] * (1 if isinstance(x, DTensor) else sharding.ranks.size)
    shard = sharding.padded(local(x), dim, length) if isinstance(x, DTensor) else x
    operands = [layer.operands() for layer in layers]
    weights, biases = [weight for weight, _ in operands], [bias for _, bias in operands]
    outputs = all_gather_gemm(shard, weights, bias=biases, dim=dim, **sharding.keywords())
    return [
        layer.delivered(
            resized(own, dim, length).contiguous(), Shard(x.dim() - 1), layer.out_features
        )
        for layer, own in zip(layers, outputs, strict=True)
    ]


class RowwiseLinear(_ShardedLinear):
    def forward(self, input: Tensor) -> Tensor:
        sharding, last = self.sharding, input.dim() - 1
        x, weight = self._own_features(input), local(self.weight)
        if x.shape[-1] == weight.shape[1]:  # A mistake gets the product's own error.
            x, weight = (sharding.padded(each, -1, self.in_features) for each in (x, weight))
        if sharding.output_layout.is_partial():
            bias = None if self.bias is None else local(self.bias, Partial()) / sharding.ranks.size
            return self.delivered(
                gemm(x, weight.t(), bias=bias, scaling=sharding.scaling), Partial()
            )
        keywords = {"bias": local(self.bias), **sharding.keywords()}
        if (dim := _sequence_dim(sharding.output_layout, last + 1)) is None:
            return self.delivered(gemm_all_reduce(x, weight.t(), **keywords), Replicate())
        length, size = x.shape[dim], sharding.ranks.size
        x = resized(x, dim, ceil_div(length, size) * size)
        own = gemm_reduce_scatter(x, weight.t(), dim=dim, **keywords)
        return self.delivered(own, Shard(dim), length)

    def _own_features(self, x: Tensor) -> Tensor:
        last = x.dim() - 1
        if not isinstance(x, DTensor) and _sharded_dim(self.sharding.input_layout, x.dim()) == last:
            return x
        return self.as_dtensor(x).redistribute(placements=[Shard(last)]).to_local()
