"""Subclasses of Megatron-Core's two linear layers."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from megatron.core.tensor_parallel import layers as stock
from torch import Tensor

from overlap.autograd.dispatch import dispatch
from overlap.options import Options, Scaling, check_choices
from overlap.request import ALL_GATHER, REDUCE_SCATTER, Operands, Request


def _into_main_grad(weight: Any, write: Callable[[Tensor, bool], None]) -> Tensor | None:
    sharded = hasattr(weight, "__fsdp_param__")  # Megatron-FSDP lends a buffer to overwrite.
    if sharded:
        weight.main_grad = weight.get_main_grad()
    write(weight.main_grad, not sharded)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    # Megatron's DDP starts its own reduction when a gradient arrives, but does not read this one.
    return (torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like)(
        weight
    )


class _Overlapped(torch.nn.Module):
    backend: str | Options = "auto"
    scaling: str | Scaling | None = None
    always_fuses = False  # Into main_grad, whatever the config says.
    handed_back: str | None  # Why Megatron's own code runs this layer.
    tp_group: Any
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        *args: Any,
        config: Any,
        backend: str | Options | None = None,
        scaling: str | Scaling | EllipsisType | None = ...,
        **kwargs: Any,
    ) -> None:
        unfused = copy.copy(config)
        unfused.gradient_accumulation_fusion = False  # Or the constructor would ask for apex.
        super().__init__(*args, config=unfused, **kwargs)
        self.config = config
        self.backend = self.backend if backend is None else backend
        self.scaling = self.scaling if scaling is ... else scaling
        check_choices(self.backend, self.scaling)
        self.handed_back = self._reason_to_hand_back()
        # Without the fusion, Megatron's DDP adds each gradient to main_grad itself.
        can_fuse = not self.handed_back or stock._grad_accum_fusion_available
        wanted = config.gradient_accumulation_fusion or self.always_fuses
        self.gradient_accumulation_fusion = wanted and can_fuse
        if self.handed_back:
            warnings.warn(
                f"overlap leaves a {type(self).__name__} to Megatron's own code, with neither "
                f"overlap nor scaling: {self.handed_back}",
                stacklevel=1,
            )

    def _reason_to_hand_back(self) -> str | None:
        reasons = {
            "it belongs to an expert": self.is_expert,
            "sequence parallelism is off": not self.sequence_parallel,
            "its weight is sharded by GTP": getattr(self, "gtp_remat_size", 1) > 1,
            **{
                f"{name} is on": getattr(self.config, name, False)
                for name in (
                    "defer_embedding_wgrad_compute",
                    "cpu_offloading",
                    "batch_invariant_mode",
                )
            },
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _multiply(
        self, function: str, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any = None
    ) -> Tensor:
        request = Request(function, self.tp_group, self.backend, self.scaling, dtype)
        sink = partial(_into_main_grad, weight) if self.gradient_accumulation_fusion else None
        return dispatch(request, Operands(x, [weight.t()], [bias]), sink=sink)[0]

    def __repr__(self) -> str:
        choices = f"backend={self.backend!r}, scaling={self.scaling!r}"
        state = f"handed back: {self.handed_back}" if self.handed_back else choices
        return f"{super().__repr__()} [overlap: {state}]"


class ColumnParallelLinear(_Overlapped, stock.ColumnParallelLinear):  # type: ignore[misc]
    """Takes Megatron's arguments, and `backend` and `scaling`."""

    def _forward_impl(self, input: Tensor, weight: Tensor, **kwargs: Any) -> Any:
        if self.handed_back:
            return super()._forward_impl(input, weight, **kwargs)
        return self._multiply(ALL_GATHER, input, weight, kwargs["bias"], kwargs.get("output_dtype"))


class RowParallelLinear(_Overlapped, stock.RowParallelLinear):  # type: ignore[misc]
    """Takes Megatron's arguments, and `backend` and `scaling`."""

    def forward(self, input_: Tensor) -> Any:
        if self.handed_back:
            return super().forward(input_)
        output = self._multiply(REDUCE_SCATTER, input_, self.weight, None)
        if self.skip_bias_add:
            return output, self.bias
        # Added here, the bias gets the partial gradient that Megatron goes on to sum.
        return output if self.bias is None else output + self.bias, None
