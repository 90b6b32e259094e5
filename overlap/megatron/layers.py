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

_STOCK_ONLY = ("defer_embedding_wgrad_compute", "cpu_offloading", "batch_invariant_mode")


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
    _announced: str | None = None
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
        self.gradient_accumulation_fusion = config.gradient_accumulation_fusion or self.always_fuses
        self._hands_back()

    @property
    def handed_back(self) -> str | None:
        """Why Megatron's own code runs this layer. Megatron may change that on a built layer."""
        if self.is_expert or self.explicit_expert_comm:
            return "it belongs to an expert"
        if not self.sequence_parallel:
            return "sequence parallelism is off"
        if getattr(self, "gtp_remat_size", 1) > 1:
            return "its weight is sharded by GTP"
        return next(
            (f"{name} is on" for name in _STOCK_ONLY if getattr(self.config, name, 0)), None
        )

    def _hands_back(self) -> bool:
        if not (reason := self.handed_back):
            return False
        if not stock._grad_accum_fusion_available:
            self.gradient_accumulation_fusion = False  # Megatron's DDP then adds to main_grad.
        if reason != self._announced:
            self._announced = reason
            warnings.warn(
                f"overlap leaves a {type(self).__name__} to Megatron's own code, with neither "
                f"overlap nor scaling: {reason}",
                stacklevel=1,
            )
        return True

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
        if self._hands_back():
            kwargs["gradient_accumulation_fusion"] = self.gradient_accumulation_fusion
            return super()._forward_impl(input, weight, **kwargs)
        return self._multiply(ALL_GATHER, input, weight, kwargs["bias"], kwargs.get("output_dtype"))


class RowParallelLinear(_Overlapped, stock.RowParallelLinear):  # type: ignore[misc]
    """Takes Megatron's arguments, and `backend` and `scaling`."""

    def forward(self, input_: Tensor) -> Any:
        if self._hands_back():
            return super().forward(input_)
        output = self._multiply(REDUCE_SCATTER, input_, self.weight, None)
        if self.skip_bias_add:
            return output, self.bias
        # Added here, the bias gets the partial gradient that Megatron goes on to sum.
        return output if self.bias is None else output + self.bias, None
