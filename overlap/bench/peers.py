"""The same collective product as other libraries run it, in plain types or per-tensor FP8."""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._autograd import DeviceType
from torch._C._distributed_c10d import _SymmetricMemory

from overlap.backends.choice import backend_for, refusal
from overlap.backends.cublasmp.backend import CublasMpBackend
from overlap.bench.contenders import Unavailable
from overlap.bench.shapes import Shape
from overlap.bench.timer import Work
from overlap.check.precisions import Precision
from overlap.check.trial import Trial
from overlap.comm.collectives import all_gather_into, reduce_scatter_into
from overlap.comm.operation import Operation
from overlap.comm.team import team_of
from overlap.comm.topology import places, shares_gpu
from overlap.matmul.operand import Input, Operand
from overlap.matmul.route import Kernel, Recipe
from overlap.options import CublasMp
from overlap.problem import Problem

BARE = {"bare cublasmp": "default", "bare p2p": "split_p2p", "bare no_overlap": "no_overlap"}
PEERS = ("plain", *BARE, "async-TP", "native async-TP")
NATIVE_ASYNC_TP = "TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP"
MULTICAST_ROWS = 2048  # Up to here torch's all-gather operator prefers multicast.


def is_per_tensor_fp8(precision: Precision) -> bool:
    quantised = precision.beforehand(a=True)
    return quantised.a.scaling == quantised.b.scaling == "fp8"


def _parts(operand: Input) -> Operand[Tensor]:
    if isinstance(operand, Tensor):
        return Operand(operand)
    return Operand(operand.data, operand.scales.clone())  # cuBLASLt wants it aligned.


class TorchProduct:
    """A trial's operands as torch takes them, and torch's own GEMM with its settings."""

    def __init__(self, trial: Trial) -> None:
        precision = trial.precision
        if precision.quantised and not is_per_tensor_fp8(precision):
            raise Unavailable("it has no such format")
        (self.a, self.a_scale, _), (self.b, self.b_scale, _) = map(
            _parts, (trial.a, *trial.weights)
        )
        self.dtype, self.fast = (
            trial.dtype,
            bool(precision.scaling and precision.scaling.fast_accum),
        )
        self.mm: Callable[[Tensor, Tensor], Tensor] = torch.mm
        if self.a_scale is not None and self.b_scale is not None:
            self.mm = partial(
                torch._scaled_mm,
                scale_a=self.a_scale,
                scale_b=self.b_scale,
                out_dtype=self.dtype,
                use_fast_accum=self.fast,
            )


class Peers(TorchProduct):
    """In FP8, all ranks' shards must share one scale."""

    def __init__(self, trial: Trial, shape: Shape) -> None:
        super().__init__(trial)
        self._shape, self._size, self._device = shape, trial.size, trial.device
        self._recipe = Recipe(trial.precision.a, trial.precision.b, fast_accum=self.fast)
        self._team = team_of(None)

    def work(self, name: str) -> Work:
        if name in BARE:
            return self._bare_cublasmp(BARE[name])
        makers = {"plain": self._plain, "async-TP": self._async_tp}
        return makers.get(name, self._native_async_tp)()

    def _plain(self) -> Work:
        """What a user would write with torch alone."""
        a, b, mm, dtype = self.a, self.b, self.mm, self.dtype
        (_, operation, m, n, k), size = self._shape, self._size
        raw = a.view(torch.uint8)

        def gather() -> Tensor:
            all_gather_into(whole := a.new_empty(m, k), a)
            return mm(whole, b)

        def gather_bytes() -> Tensor:
            all_gather_into(whole := raw.new_empty(m, k), raw)
            return mm(whole.view(a.dtype), b)

        def scatter() -> Tensor:
            reduce_scatter_into(share := a.new_empty(m // size, n, dtype=dtype), mm(a, b))
            return share

        def reduce() -> Tensor:
            dist.all_reduce(total := mm(a, b))
            return total

        if operation == "ag":
            return gather_bytes if a.itemsize == 1 else gather
        return scatter if operation == "rs" else reduce

    def _require(self, backend: str) -> None:
        if self._device.type != "cuda" or self._size == 1:
            raise Unavailable("it needs two or more ranks on GPUs")
        if reason := refusal(self._team, self._device, backend):
            raise Unavailable(reason)

    def _bare_cublasmp(self, algorithm: str) -> Work:
        """The library call under "cublasmp", with no checks and a ready output."""
        self._require("cublasmp")
        shape, device = self._shape, self._device
        if shape.n * self.a.itemsize % 16 or shape.k * self.a.itemsize % 16:
            raise Unavailable("n and k would need padding")
        backend = backend_for(self._team, device, CublasMp())
        assert isinstance(backend, CublasMpBackend)
        operation = Operation(1 + ("ag", "rs", "ar").index(shape.operation))
        problem = Problem(operation, self._recipe, self.dtype, len(self.a), shape.k, (shape.n,))
        route = backend.route(problem, self._size, device)
        if route.kernel not in (Kernel.PLAIN, Kernel.FP8) or route.fast_accum != self.fast:
            raise Unavailable("it lacks this format or accumulation mode here")
        out = self.a.new_empty(problem.out_rows(self._size), shape.n, dtype=self.dtype)
        operands = Operand(self.a, self.a_scale), Operand(self.b.t(), self.b_scale)
        call = backend.bind(operation, route, algorithm, out, *operands)

        def work(kept: object = operands) -> Tensor:  # The call holds only the scales' addresses.
            call()
            return out

        return work

    def _async_tp(self) -> Work:
        self._require("ring")
        if self._shape.operation == "ar":
            raise Unavailable("it has no all-reduce")
        import torch.distributed._symmetric_memory  # Registers the operators.

        a, b, name, operators = self.a, self.b, self._team.group.group_name, torch.ops.symm_mem
        a_scale, b_scale, dtype, fast = self.a_scale, self.b_scale, self.dtype, self.fast
        gathers, whole = self._shape.operation == "ag", [self._shape.m, self._shape.n]
        if a_scale is not None and gathers:
            return lambda: operators.fused_all_gather_scaled_matmul(
                a, [b], a_scale, [b_scale], 0, name, [None], [None], [dtype], [fast]
            )[1][0]
        if a_scale is not None:
            return lambda: operators.fused_scaled_matmul_reduce_scatter(
                a, b, a_scale, b_scale, "sum", 0, 0, name, whole, None, None, dtype, fast
            )
        if not gathers:
            return lambda: operators.fused_matmul_reduce_scatter(a, b, "sum", 0, name)
        # One GPU cannot join a multicast twice. Asking for the input keeps torch off that path.
        return_a = (
            self._shares_gpu()
            and self._shape.m <= MULTICAST_ROWS
            and _SymmetricMemory.has_multicast_support(DeviceType.CUDA, self._device.index)
        )
        return lambda: operators.fused_all_gather_matmul(a, [b], 0, name, return_A=return_a)[1][0]

    def _shares_gpu(self) -> bool:
        return shares_gpu(places(self._team, self._device))

    def _native_async_tp(self) -> Work:
        usual, shape, size = self._async_tp(), self._shape, self._size
        applies = shape.operation == "ag" and 2048 < shape.m <= 4096 and shape.m // size % size == 0
        if not applies or self.a.dtype != torch.bfloat16:
            raise Unavailable(
                "torch takes this path only for BF16 all-gathers of 2049 to 4096 rows"
            )
        if self._shares_gpu():
            raise Unavailable("it deadlocks on a shared GPU, where its copies need its GEMM's SMs")

        def work() -> object:
            os.environ[NATIVE_ASYNC_TP] = "1"
            try:
                return usual()
            finally:
                del os.environ[NATIVE_ASYNC_TP]

        return work
