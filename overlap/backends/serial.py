"""The "torch" backend: a torch.distributed collective and a local GEMM, one after the other."""

import torch
import torch.distributed as dist
from torch import Tensor

from overlap.backends.base import (
    Backend,
    Call,
    Result,
    from_rank_order,
    gather_operand,
    to_rank_order,
)
from overlap.comm.collectives import all_gather_into, reduce_scatter_into
from overlap.comm.operation import Operation
from overlap.formats import as_bytes
from overlap.hardware import hardware_of
from overlap.matmul import local
from overlap.matmul.operand import Operand
from overlap.matmul.route import Route, choose_route
from overlap.options import Torch
from overlap.plan.matrix import dense
from overlap.problem import Problem


class SerialBackend(Backend[Torch]):
    @staticmethod
    def route(problem: Problem, size: int, device: torch.device) -> Route:
        whole = problem.operation is Operation.ALL_GATHER and not problem.own_scales
        rows = problem.rows * size if whole else problem.rows
        return choose_route(problem.recipe, hardware_of(device), rows, problem.k, problem.widths)

    def run(self, call: Call, options: Torch) -> Result:
        if call.problem.operation is Operation.ALL_GATHER:
            return from_rank_order(self._gather(call), call.problem.outer, self.team.size)
        return Result([self._reduce(call)])

    def share_amax(self, amax: Tensor) -> Tensor:
        return self._all_gather(amax.view(1, 1)).view(-1)

    def _all_gather(self, shard: Tensor) -> Tensor:
        whole = self.empty_whole(shard)
        if whole.numel():
            all_gather_into(as_bytes(whole), as_bytes(shard.detach()), group=self.team.group)
        return whole

    def _gather(self, call: Call) -> Result:
        problem, size = call.problem, self.team.size
        gathered = gather_operand(call, size, self._all_gather)
        outputs = []
        for weight, bias in zip(call.weights, call.biases, strict=True):
            out = self.empty(problem.rows * size, len(weight.values), problem.out_dtype)
            if not problem.own_scales:
                local.multiply(problem.recipe, out, gathered, weight, bias)
            elif out.numel():
                assert gathered.scales is not None
                parts = (part.chunk(size) for part in (out, gathered.values, gathered.scales))
                for rows, values, scales in zip(*parts, strict=True):
                    shard, target = Operand(dense(values), dense(scales[0, 0])), dense(rows)
                    rows.copy_(local.multiply(problem.recipe, target, shard, weight, bias))
            outputs.append(out)
        return Result(outputs, gathered if call.return_gathered else None)

    def _reduce(self, call: Call) -> Tensor:
        problem, size = call.problem, self.team.size
        (weight,), (bias,), (width,) = call.weights, call.biases, problem.widths
        partial = self.empty(problem.rows, width, problem.out_dtype)
        a = to_rank_order(call.a, problem.outer, size)
        out = local.multiply(problem.recipe, partial, a, weight)
        if problem.operation is Operation.REDUCE_SCATTER:
            out = self.empty(problem.rows // size, width, problem.out_dtype)
            if out.numel():
                reduce_scatter_into(out, partial, group=self.team.group)
        elif out.numel():
            dist.all_reduce(out, group=self.team.group)
        return out if bias is None else out.add_(bias)
