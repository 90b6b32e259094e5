"""A group of one rank, where every operation is a local product."""

from collections.abc import Sequence

from torch import Tensor

from overlap import _C
from overlap.backends.base import Backend, Call, Result, Shard, Task, gather_operand
from overlap.backends.cost import fits_persistent
from overlap.backends.fused.steps import Gemm, room_on
from overlap.matmul import local
from overlap.matmul.operand import Operand, next_operand
from overlap.matmul.planner import Planner
from overlap.matmul.route import Route
from overlap.options import Fused
from overlap.plan.program import Builder, run_local


class SoloBackend(Backend[object]):
    def run(self, call: Call, options: object) -> Result:
        problem = call.problem
        route = self.route(problem, 1, self.device)
        outputs = [self.empty(problem.rows, width, problem.out_dtype) for width in problem.widths]
        for out, weight, bias in zip(outputs, call.weights, call.biases, strict=True):
            if isinstance(options, Fused) and fits_persistent(problem, route, 1):
                self._multiply_persistently(route, options.tile, out, call.a, weight, bias)
            else:
                local.multiply(problem.recipe, out, call.a, weight, bias)
        return Result(
            outputs, gather_operand(call, 1, Tensor.clone) if call.return_gathered else None
        )

    def _multiply_persistently(
        self,
        route: Route,
        tile: str,
        out: Tensor,
        a: Operand[Tensor],
        b: Operand[Tensor],
        bias: Tensor | None,
    ) -> None:
        def plan(builder: Builder) -> list[_C.Work]:
            from overlap.backends.fused.launch import Launcher  # Triton is slow to import.

            planner, target = Planner(builder, route), builder.matrix()
            left, right = (planner.prepare_for_tma(next_operand(builder)) for _ in range(2))
            room = room_on(self.device, 1, leave_for_copies=False)
            gemm = Gemm(True, left, right, target, 1, builder.optional())
            launcher = Launcher(self.device, room, route=route, tile=tile)
            return planner.engine.collect() + launcher.works(gemms=[gemm])

        run_local((Fused, route, tile), (out, *a, *b, bias), plan)

    def share_amax(self, amax: Tensor) -> Tensor:
        return amax

    def gather_beside(self, shards: Sequence[Shard], task: Task) -> list[Tensor]:
        task()
        return [shard.rows for shard in shards]

    def scatter_beside(self, summand: Tensor, task: Task) -> Tensor:
        task()
        return summand
