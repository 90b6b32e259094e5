"""The "cublasmp" backend: NVIDIA's cuBLASMp, on an NCCL communicator of our own."""

import itertools
import os
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from overlap import _C
from overlap.backends.base import (
    Backend,
    Call,
    Result,
    from_rank_order,
    gather_operand,
    to_rank_order,
)
from overlap.backends.cublasmp.layout import Description, attribute
from overlap.backends.cublasmp.operands import Units, prepared, with_scale_applied
from overlap.comm.link import refuse_growth_in_graph
from overlap.comm.memory import make_room, together
from overlap.comm.operation import Operation
from overlap.comm.team import Team
from overlap.comm.topology import (
    SHARED_GPU_REMEDY,
    common_hardware,
    mapping_refusal,
    places,
    shares_gpu,
)
from overlap.errors import UnsupportedError
from overlap.formats import SCALE_TILE
from overlap.hardware import hardware_of
from overlap.layouts import padded, round_up, trimmed
from overlap.libraries import cublasmp_refusal, cublasmp_version
from overlap.matmul.operand import Operand
from overlap.matmul.route import Kernel, Route, choose_route
from overlap.options import CublasMp
from overlap.plan.program import PlanCache, current_stream, is_capturing
from overlap.problem import Problem


def _is_recent() -> bool:
    """Whether it has fast accumulation and a device-side alpha, and keeps the gathered input."""
    return (cublasmp_version() or ()) >= (0, 12)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class CublasMpBackend(Backend[CublasMp]):
    def __init__(self, team: Team, device: torch.device) -> None:
        super().__init__(team, device)
        refuse_growth_in_graph(device)
        proposal = _C.new_nccl_id().hex() if team.rank == 0 else None
        nccl_id = bytes.fromhex(team.exchange("starting cuBLASMp", proposal)[0])
        self._session = _C.MpSession(device.index or 0, nccl_id, team.rank, team.size)
        self._products: PlanCache[_C.MpProduct] = PlanCache()
        self._captured = False  # With the present workspace.
        # NCCL does not end a communicator while a graph that uses it exists: it waits, for ever.
        self._ever_captured = False

    @staticmethod
    def refusal(team: Team, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"it runs on CUDA tensors, and these are on the {device.type.upper()}"
        own = cublasmp_refusal()
        if shares_gpu(places(team, device)) and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            own = own or f"NCCL refuses several ranks on one GPU: {SHARED_GPU_REMEDY}"
        if hardware_of(device) != common_hardware(places(team, device)):
            own = own or "the GPU or CUDA version has FP8 formats that another rank's lacks"
        answers = team.exchange("looking for cuBLASMp", [own, cublasmp_version()])
        for rank, (refusal, version) in zip(team.ranks, answers, strict=True):
            if refusal:
                return f"on rank {rank}, {refusal}"
            if version != answers[0][1]:
                return f"ranks {team.ranks[0]} and {rank} have different versions of cuBLASMp"
        if mapping_refusal(places(team, device)) and not CublasMpBackend._can_overlap(team, device):
            return "NCCL has no symmetric memory for these ranks, and cuBLASMp needs it to overlap"
        return None

    @staticmethod
    def _can_overlap(team: Team, device: torch.device) -> bool:
        """Between hosts that depends on their link, and only an attempt tells."""
        probe, able = CublasMpBackend(team, device), True
        try:
            probe._reserve(1)
        except UnsupportedError:
            able = False
        probe.close()
        return all(team.exchange("trying cuBLASMp", able))

    @staticmethod
    @lru_cache(maxsize=1024)
    def route(problem: Problem, size: int, device: torch.device) -> Route:
        recipe = problem.recipe._replace(
            rebase=False, fast_accum=problem.recipe.fast_accum and _is_recent()
        )
        # Sizes are padded, so any aligned ones choose the same kernel.
        route = choose_route(recipe, hardware_of(device), SCALE_TILE, SCALE_TILE, [SCALE_TILE])
        needs_alpha = not route.on_fp8_cores and "fp8" in (recipe.a.scaling, recipe.b.scaling)
        if needs_alpha and not _is_recent():
            return Route(Kernel.DECODED, torch.float32, tf32=recipe.tf32)
        return route

    def run(self, call: Call, options: CublasMp) -> Result:
        problem, size = call.problem, self.team.size
        route = self.route(problem, size, self.device)
        if problem.operation is Operation.ALL_GATHER:
            result = self._gather(call, route, options.algorithm)
            return from_rank_order(result, problem.outer, size)
        return Result([self._reduce(call, route, options.algorithm)])

    def share_amax(self, amax: Tensor) -> Tensor:
        return self._all_gather(amax.view(1, 1)).view(-1)

    def _all_gather(self, shard: Tensor) -> Tensor:
        whole = self.empty_whole(shard)
        if shard.nbytes:
            self._note_use()
            stream = current_stream(self.device)
            self._session.all_gather(whole.data_ptr(), shard.data_ptr(), shard.nbytes, stream)
        return whole

    def _gather(self, call: Call, route: Route, algorithm: str) -> Result:
        problem, size = call.problem, self.team.size
        units, rows = Units.of(route), problem.rows * size
        k = round_up(max(problem.k, 1), units.columns)
        a = prepared(call.a, route, 1, round_up(problem.rows, units.rows), k, k_major=True)
        if self._applies_scales(route):
            a = with_scale_applied(a)
        # cuBLASMp takes one scale for all shards. Their own ones are applied to the result.
        shard_scales = None
        if problem.own_scales and a.scales is not None:
            shard_scales = self._all_gather(a.scales.view(1, 1)).view(size, 1, 1)
            a = Operand(a.values, torch.ones_like(a.scales))
        direct = route.writes(problem.out_dtype) and shard_scales is None
        dtype = problem.out_dtype if direct else torch.float32

        values = None
        wanted = call.return_gathered and a.values.dtype == call.a.values.dtype
        outputs = []
        for weight, bias in zip(call.weights, call.biases, strict=True):
            width = len(weight.values)
            if not rows or not width:
                outputs.append(self.empty(rows, width, problem.out_dtype))
                continue
            b = self._weight(weight, route, round_up(width, units.columns), k, k_major=False)
            out = self.empty(len(a.values) * size, len(b.values), dtype)
            fused = None
            if bias is not None and direct and not (route.on_fp8_cores and dtype == torch.float32):
                fused, bias = padded(bias.view(1, -1), 1, 1, len(b.values)), None
            copy = None
            if wanted and values is None and _is_recent():
                copy = values = self.empty(len(out), k, a.values.dtype)
            self.bind(Operation.ALL_GATHER, route, algorithm, out, a, b, fused, copy)()
            out = trimmed(out, size, rows, width)
            outputs.append(self._finish(out, problem.out_dtype, bias, shard_scales))
        if not call.return_gathered:
            return Result(outputs)
        if values is not None:
            values = trimmed(values, size, rows, problem.k)
        return Result(outputs, gather_operand(call, size, self._all_gather, values))

    def _reduce(self, call: Call, route: Route, algorithm: str) -> Tensor:
        problem, size = call.problem, self.team.size
        (weight,), (bias,), (width,) = call.weights, call.biases, problem.widths
        if not problem.rows or not width:
            return self.empty(problem.out_rows(size), width, problem.out_dtype)
        units, scatters = Units.of(route), problem.operation is Operation.REDUCE_SCATTER
        k, runs = round_up(max(problem.k, 1), units.columns), size if scatters else 1
        rows = round_up(problem.rows, units.rows * size)
        # Each rank's rows of a transposed operand must start on an aligned address.
        k_major = not scatters or route.kernel is Kernel.FP8 or rows // size % units.columns != 0
        a = to_rank_order(call.a, problem.outer, size)
        a = prepared(a, route, runs, rows, k, k_major or not self._any_layout(route))
        if self._applies_scales(route):
            a = with_scale_applied(a)
        b = self._weight(weight, route, round_up(width, units.columns), k, k_major=not scatters)
        dtype = problem.out_dtype if route.writes(problem.out_dtype) else torch.float32
        out = self.empty(rows // runs, len(b.values), dtype)
        self.bind(problem.operation, route, algorithm, out, a, b)()
        return self._finish(trimmed(out, 1, problem.out_rows(size), width), problem.out_dtype, bias)

    def _any_layout(self, route: Route) -> bool:
        block_scaled = route.kernel is Kernel.BLOCK_SCALED
        return not route.on_fp8_cores or (block_scaled and hardware_of(self.device).any_layout)

    @staticmethod
    def _applies_scales(route: Route) -> bool:
        """Whether per-tensor scales go into the operands, for want of a device-side alpha."""
        return route.compute == torch.float32 and not _is_recent()

    def _weight(
        self, weight: Operand[Tensor], route: Route, width: int, k: int, k_major: bool
    ) -> Operand[Tensor]:
        b = prepared(weight, route, 1, width, k, k_major or not self._any_layout(route))
        return with_scale_applied(b) if self._applies_scales(route) else b

    def _finish(
        self, out: Tensor, dtype: torch.dtype, bias: Tensor | None, scales: Tensor | None = None
    ) -> Tensor:
        if out.dtype == dtype and bias is None and scales is None:
            return out
        result = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
        if scales is None:
            return result.copy_(out) if bias is None else torch.add(out, bias, out=result)
        shards, target = (each.view(len(scales), -1, out.shape[1]) for each in (out, result))
        if bias is None:
            torch.mul(shards, scales, out=target)
        else:
            torch.addcmul(bias, shards, scales, out=target)
        return result

    def bind(
        self,
        operation: Operation,
        route: Route,
        algorithm: str,
        out: Tensor,
        a: Operand[Tensor],
        b: Operand[Tensor],
        bias: Tensor | None = None,
        gathered: Tensor | None = None,
    ) -> Callable[[], None]:
        """The bare library call, on operands that are already as cuBLASMp takes them."""
        factors = None
        pointers = {} if bias is None else {attribute("BIAS_POINTER"): bias.data_ptr()}
        if route.on_fp8_cores:
            pointers[attribute("A_SCALE_POINTER")] = _address(b.scales)
            pointers[attribute("B_SCALE_POINTER")] = _address(a.scales)
        elif scales := [each.scales for each in (a, b) if each.scales is not None]:
            alpha = scales[0] if len(scales) == 1 else scales[0] * scales[1]
            factors = torch.nn.functional.pad(alpha.view(1), (0, 1))  # Beta is zero.
        left, right = a.values, b.values
        description = Description(
            *(operation, route, algorithm, len(left), left.shape[1], len(right)),
            *(left.dtype, right.dtype, out.dtype, bias is not None, factors is not None),
            *(left.is_contiguous(), right.is_contiguous()),
        )
        product = self._products.get(description, lambda: self._product(description))
        self._note_use()
        return lambda: product.run(
            *(right.data_ptr(), left.data_ptr(), out.data_ptr(), _address(factors), pointers),
            *(_address(gathered), 0 if gathered is None else gathered.nbytes),
            current_stream(self.device),
        )

    def _note_use(self) -> None:
        if is_capturing(self.device):
            self._captured = self._ever_captured = True

    def _product(self, description: Description) -> _C.MpProduct:
        try:
            # Layouts and bias may differ between ranks, so growth must not depend on them.
            shape = description._replace(a_k_major=True, b_k_major=True, bias=False)
            self._reserve(self._largest_need(shape))
            return self._describe(description)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"cuBLASMp cannot run {description.operation.title} with the algorithm "
                f'"{description.algorithm}" here ({error}): use CublasMp("default")'
            ) from error

    def _describe(self, description: Description) -> _C.MpProduct:
        return description.product(self._session, self.team.size)

    def _largest_need(self, shape: Description) -> int:
        free = self._any_layout(shape.route) and shape.operation is not Operation.ALL_REDUCE
        scatters = shape.operation is Operation.REDUCE_SCATTER
        variants = itertools.product(
            (True, False) if free and scatters else (True,), (True, False) if free else (True,)
        )
        return max(
            self._describe(shape._replace(a_k_major=a, b_k_major=b)).workspace_bytes
            for a, b in variants
        )

    def _reserve(self, nbytes: int) -> None:
        capacity = self._session.capacity
        if capacity and nbytes <= capacity:
            return
        refuse_growth_in_graph(self.device)
        self.synchronize()
        wanted = round_up(max(nbytes, capacity * 3 // 2, 1), 2 << 20)
        what = f"growing cuBLASMp's workspace to {wanted} bytes"
        together(self.team, what, lambda: make_room(self.device, wanted))
        captured = self.team.exchange(what, self._captured)
        self._session.resize(wanted, any(captured))
        self._captured = False

    def close(self) -> None:
        # Unlike the library's own waits, this is bounded.
        captured = self.team.exchange("closing cuBLASMp", self._ever_captured)
        self._products.clear()
        self._session.close(any(captured))

    def abandon(self) -> None:
        self.synchronize()
        self._products.clear()
        if not self._ever_captured:
            self._session.abort()
