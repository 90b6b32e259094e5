"""torch's column-wise and row-wise styles, with their communication overlapped."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as stock

from overlap.dtensor.linear import ColwiseLinear, RowwiseLinear, Sharding
from overlap.nn.ranks import Ranks
from overlap.options import Options, Scaling, check_choices


def distribute(
    module: nn.Module, name: str, mesh: DeviceMesh, layout: Placement, source: int | None = 0
) -> None:
    """Makes a DTensor of the parameter. One that is already so, as a tied one may be, is kept."""
    parameter = getattr(module, name)
    if parameter is None:
        return
    if isinstance(parameter, DTensor) and (parameter.device_mesh, *parameter.placements) == (
        mesh,
        layout,
    ):
        return
    sharded = distribute_tensor(parameter.detach(), mesh, [layout], src_data_rank=source)
    module.register_parameter(name, nn.Parameter(sharded, parameter.requires_grad))


class _Overlapped(stock.ParallelStyle):
    input_layouts: tuple[Placement]
    output_layouts: tuple[Placement]
    use_local_output: bool
    _becomes: type[ColwiseLinear | RowwiseLinear]
    _placements: tuple[Placement, Placement]  # Of the weight and the bias.

    def __init__(
        self, *, backend: str | Options = "auto", scaling: str | Scaling | None = None, **stock: Any
    ) -> None:
        super().__init__(**stock)
        check_choices(backend, scaling)
        self.backend, self.scaling = backend, scaling

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, nn.Embedding):  # It has no GEMM.
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]
        if type(module) is not nn.Linear or "forward" in vars(module):
            raise TypeError(
                f"{type(self).__name__} replaces the forward of a plain nn.Linear, and would lose "
                f"what this {type(module).__name__} adds to it. Apply it before other wrappers, or "
                "use torch's own style here"
            )
        (given,), (wanted,) = self.input_layouts, self.output_layouts
        ranks = Ranks.of(device_mesh.get_group())
        for name, layout in zip(("weight", "bias"), self._placements, strict=True):
            distribute(module, name, device_mesh, layout, self.src_data_rank)
        sharding = Sharding(ranks, given, wanted, self.use_local_output, self.backend, self.scaling)
        module.__class__ = self._becomes
        vars(module)["sharding"] = sharding
        return module


class ColwiseParallel(_Overlapped, stock.ColwiseParallel):
    """Takes torch's arguments, and `backend` and `scaling`.

    It overlaps the gather of an input that is sharded along the sequence.
    """

    _becomes, _placements = ColwiseLinear, (Shard(0), Shard(0))


class RowwiseParallel(_Overlapped, stock.RowwiseParallel):
    """Takes torch's arguments, and `backend` and `scaling`. It overlaps the sum over ranks."""

    _becomes, _placements = RowwiseLinear, (Shard(1), Replicate())
