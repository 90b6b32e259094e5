"""Checks and runs one collective product, with no regard to autograd."""

from collections.abc import Sequence
from typing import Any

from overlap.arguments import check_bias, check_collective, check_product
from overlap.backends.base import Backend, Call, Result, Shard
from overlap.backends.choice import backend_for, choose
from overlap.comm.operation import Operation
from overlap.comm.team import team_of
from overlap.matmul.local import addend
from overlap.matmul.operand import canonical, made_dense
from overlap.options import Fused, Options, Ring, backend_options
from overlap.plan.recording import check_in_replays, give_up_recording
from overlap.request import COLLECTIVES, Operands, Request


class Collective:
    """Making one checks the arguments, and involves no peer."""

    def __init__(self, request: Request, operands: Operands) -> None:
        self.named = backend_options(request.backend)
        self.product = product = check_product(operands.a, operands.weights, request.scaling)
        pairs = zip(operands.biases, product.widths, strict=True)
        self._biases = [check_bias(bias, width, product.device) for bias, width in pairs]
        self.team = team_of(request.group)
        self.problem, self.leading = check_collective(
            COLLECTIVES[request.function], product, self.team.size, request.out_dtype, request.dim
        )
        self._return_gathered = request.return_gathered

    def backend(self) -> tuple[Backend[Any], Options]:
        self.team.raise_fault()
        check_in_replays(self.team.raise_fault)
        options = choose(self.team, self.product.device, self.problem, self.named).options
        if self.team.size > 1 and not isinstance(options, (Fused, Ring)):
            give_up_recording()  # The others work outside programs too.
        return backend_for(self.team, self.product.device, options), options

    def run(self, cargo: Sequence[Shard] = ()) -> Result:
        """An all-gather can take `cargo` along."""
        (runner, options), product, problem = self.backend(), self.product, self.problem
        if problem.operation is Operation.ALL_GATHER:
            left = made_dense(canonical(product.a, False, product.scaling, runner.share_amax))
        else:
            left = canonical(product.a, False, product.scaling)
        rights = [canonical(weight, True, product.scaling) for weight in product.weights]
        biases = [addend(each, problem.out_dtype) for each in self._biases]
        call = Call(problem, left, rights, biases, self._return_gathered)
        return runner.run_with_cargo(call, options, cargo) if cargo else runner.run(call, options)
