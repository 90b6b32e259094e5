"""A Llama block on one sequence, and its sharded form under each library."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as stock
from torch.nn import functional

import overlap
from overlap.bench.shapes import Model


class Branch(nn.Module):
    """Projections of one input, a function of them, and a projection back."""

    def __init__(self, hidden: int, widths: dict[str, int]) -> None:
        super().__init__()
        self.names = tuple(widths)
        self.merged_widths: list[int] = []  # Set where one layer holds all of the projections.
        for name, width in widths.items():
            self.add_module(name, nn.Linear(hidden, width, bias=False))
        self.out: nn.Module = nn.Linear(next(iter(widths.values())), hidden, bias=False)

    def forward(self, x: Tensor) -> Any:
        if self.merged_widths:
            return self.out(
                self.mix(*self.get_submodule("merged")(x).split(self.merged_widths, -1))
            )
        return self.out(self.mix(*[getattr(self, name)(x) for name in self.names]))

    def mix(self, *projections: Tensor) -> Tensor:
        gate, up = projections
        return functional.silu(gate) * up


class Attention(Branch):
    cos: Tensor
    sin: Tensor

    def __init__(self, model: Model) -> None:
        shared = (model.qkv - model.hidden) // 2
        super().__init__(model.hidden, {"q": model.hidden, "k": shared, "v": shared})
        rates = 500_000 ** -(torch.arange(0, model.head, 2) / model.head)
        angles = torch.outer(torch.arange(model.tokens), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def _rotated(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * self.cos + torch.cat([-second, first], -1) * self.sin

    def mix(self, *projections: Tensor) -> Tensor:
        q, k, v = (
            p.unflatten(1, (-1, self.cos.shape[1])).transpose(0, 1)[None] for p in projections
        )
        heads = functional.scaled_dot_product_attention(
            self._rotated(q), self._rotated(k), v, is_causal=True, enable_gqa=True
        )
        return heads[0].transpose(0, 1).flatten(1)


class Residual(nn.Module):
    def __init__(self, hidden: int, branch: Branch) -> None:
        super().__init__()
        self.norm, self.branch = nn.RMSNorm(hidden), branch

    def forward(self, x: Tensor) -> Any:
        return x + self.branch(self.norm(x))


def unsharded(model: Model, part: str) -> nn.Module:
    """The "mlp" alone, or the whole "block"."""
    mlp = Branch(model.hidden, {"gate": model.mlp_out, "up": model.mlp_out})
    if part == "mlp":
        return mlp
    return nn.Sequential(Residual(model.hidden, Attention(model)), Residual(model.hidden, mlp))


def _branches(module: nn.Module) -> list[Branch]:
    return [each for each in module.modules() if isinstance(each, Branch)]


def with_styles(module: nn.Module, mesh: DeviceMesh, choices: dict[str, Any] | None) -> nn.Module:
    """With overlap's styles, or without `choices` with torch's as torchtitan applies them."""
    module, tokens = copy.deepcopy(module), Shard(0)
    for branch in _branches(module):
        if choices is None:
            block = stock.PrepareModuleInput(
                input_layouts=tokens, desired_input_layouts=Replicate()
            )
            column, row = stock.ColwiseParallel(), stock.RowwiseParallel(output_layouts=tokens)
        else:
            block = overlap.dtensor.SharedGather(*branch.names)
            column = overlap.dtensor.ColwiseParallel(input_layouts=tokens, **choices)
            row = overlap.dtensor.RowwiseParallel(output_layouts=tokens, **choices)
        plan = {**dict.fromkeys(branch.names, column), "out": row}
        # Every rank has the same weights. Scattering them would start NCCL's point-to-point links.
        stock.parallelize_module(branch, mesh, plan, src_data_rank=None)
        stock.parallelize_module(branch, mesh, block)
    for each in module.modules():
        if isinstance(each, Residual):
            stock.parallelize_module(each.norm, mesh, stock.SequenceParallel(sequence_dim=0))
    return module


class _WithoutBias(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)[0]


def with_layers(
    module: nn.Module, mesh: DeviceMesh, source: Any, choices: dict[str, Any]
) -> nn.Module:
    """With the two parallel layers of `source`. As in Megatron, a branch's projections are one."""
    module, rank, size = copy.deepcopy(module), mesh.get_local_rank(), mesh.size()

    def layer(kind: str, own: Tensor, *sizes: int, **megatron: Any) -> nn.Module:
        if source is overlap.nn:
            made = getattr(source, kind)(
                *sizes, False, group=mesh.get_group(), device="meta", **choices
            )
        else:
            from megatron.core import ModelParallelConfig

            config = ModelParallelConfig(
                tensor_model_parallel_size=size,
                sequence_parallel=True,
                use_cpu_initialization=True,
                perform_initialization=False,
            )
            megatron |= {"config": config, "init_method": None, "tp_group": mesh.get_group()}
            made = getattr(source, kind)(
                *sizes, bias=False, skip_bias_add=True, **megatron, **choices
            )
        made.weight = nn.Parameter(own.detach().clone(memory_format=torch.contiguous_format))
        return made if source is overlap.nn else _WithoutBias(made)

    for branch in _branches(module):
        weights = [
            branch.get_parameter(f"{name}.weight").chunk(size)[rank] for name in branch.names
        ]
        out = branch.get_parameter("out.weight")
        for name in branch.names:
            delattr(branch, name)
        branch.merged_widths, (hidden, inner) = [len(weight) for weight in weights], out.shape
        merged = torch.cat(weights)
        branch.merged = layer("ColumnParallelLinear", merged, hidden, size * len(merged))
        own = out.chunk(size, 1)[rank]
        branch.out = layer("RowParallelLinear", own, inner, hidden, input_is_parallel=True)
    return module
