"""A group of one rank, where every operation is a local product."""

from collections.abc import Sequence

from torch import Tensor

from overlap.backends.base import Backend, Call, Result, Shard, Task, gather_operand
from overlap.matmul import local


class SoloBackend(Backend[object]):
    def run(self, call: Call, options: object) -> Result:
        problem = call.problem
        outputs = [self.empty(problem.rows, width, problem.out_dtype) for width in problem.widths]
        for out, weight, bias in zip(outputs, call.weights, call.biases, strict=True):
            local.multiply(problem.recipe, out, call.a, weight, bias)
        return Result(
            outputs, gather_operand(call, 1, Tensor.clone) if call.return_gathered else None
        )

    def share_amax(self, amax: Tensor) -> Tensor:
        return amax

    def gather_beside(self, shards: Sequence[Shard], task: Task) -> list[Tensor]:
        task()
        return [shard.rows for shard in shards]

    def scatter_beside(self, summand: Tensor, task: Task) -> Tensor:
        task()
        return summand
