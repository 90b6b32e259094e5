"""Times every backend and peer on one shape, after checking what each returns."""

import os
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import overlap
from overlap.backends.choice import backend_for, refusal
from overlap.backends.cublasmp import CublasMpBackend
from overlap.bench.shapes import Shape
from overlap.bench.timer import PATIENCE, Work, measure
from overlap.check.cases import Case
from overlap.check.precisions import PRECISIONS
from overlap.check.trial import Trial
from overlap.check.verdict import Mismatch
from overlap.comm.collectives import all_gather_into, reduce_scatter_into
from overlap.comm.operation import Operation
from overlap.comm.team import team_of
from overlap.comm.topology import places, shares_gpu
from overlap.formats import BLOCK
from overlap.matmul.operand import Operand
from overlap.matmul.route import Kernel, Route
from overlap.options import CublasMp, Options
from overlap.workers import World, watch

BACKENDS: dict[str, str | Options] = {
    "torch": "torch",
    "ring": "ring",
    "cublasmp": "cublasmp",
    "cublasmp p2p": CublasMp("split_p2p"),
}
FLOORS = ("gemm", "collective")
BARE = "bare cublasmp"
PEERS = ("plain", BARE, "async-TP", "native async-TP")
NATIVE_ASYNC_TP = "TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP"


class Unavailable(Exception):
    pass


def trial_for(shape: Shape, precision: str, group: Any, world: World, quantise_a: bool) -> Trial:
    """Weights are quantised beforehand, as a trainer does once a step."""
    formats = PRECISIONS[precision].beforehand(a=quantise_a)
    case = Case(shape.operation, "bench", precision)
    return Trial(
        case, group, world.rank, world.size, world.device, shape.sizes(world.size), formats
    )


def gemm_alone(shape: Shape, precision: str, device: torch.device) -> Work:
    """On operands that are already gathered and quantised."""
    whole = trial_for(shape._replace(operation="gemm"), precision, None, World(0, 1, device), True)
    a, (b,) = whole.a, whole.weights
    if isinstance(a, Tensor) and isinstance(b, Tensor) and device.type == "cuda":
        return lambda: torch.mm(a, b)
    return whole.caller("local")


def bytes_sent(shape: Shape, trial: Trial, backend: str, emulated: bool) -> int:
    """By one rank, to all the others."""
    precision, peers = trial.precision.beforehand(a=True), trial.size - 1
    rows = shape.m // trial.size
    if shape.operation != "ag":
        trips = 2 if shape.operation == "ar" else 1
        return trips * peers * rows * shape.n * trial.dtype.itemsize
    if precision.a.scaling and emulated and backend.startswith("cublasmp"):
        wide = precision.a.scaling == "mxfp8" and trial.dtype == torch.float16
        return peers * rows * shape.k * (4 if wide else trial.dtype.itemsize)
    scales = -(-shape.k // BLOCK) if precision.a.scaling == "mxfp8" else 0
    return peers * rows * (shape.k * precision.a.dtype.itemsize + scales)


class Comparison:
    def __init__(self, world: World, shape: Shape, precision: str) -> None:
        self._world, self._shape, self._precision = world, shape, precision
        self._trial = trial_for(shape, precision, None, world, quantise_a=False)
        self._team = team_of(None)

    def run(self, rounds: int, left_out: Collection[str] = ()) -> list[dict[str, Any]]:
        """A record for eager calls, and on a GPU another for graph replay."""
        shape, trial, world = self._shape, self._trial, self._world
        contenders = {"gemm": gemm_alone(shape, self._precision, world.device)}
        contenders["collective"] = self._collective_alone()
        skipped, emulated, sent = {}, [], {}
        makers = (self._plain, self._bare_cublasmp, self._async_tp, self._native_async_tp)
        peers: dict[str, Callable[[], Work]] = dict(zip(PEERS, makers, strict=True))
        for name in (*BACKENDS, *(() if trial.precision.quantised else peers)):
            watch(PATIENCE[world.device.type], f"{name} on {shape}")
            try:
                if name in left_out:
                    raise Unavailable("--skip named it")
                explained = trial.explain(BACKENDS.get(name, "torch"))
                work = trial.caller(BACKENDS[name]) if name in BACKENDS else peers[name]()
                trial.verify(work(), explained.kernel)
            except (Unavailable, overlap.UnsupportedError) as reason:
                skipped[name] = str(reason)
                continue
            except Mismatch as error:
                raise overlap.OverlapError(f"{name} is wrong on {shape}: {error}") from error
            contenders[name] = work
            sent[name] = bytes_sent(shape, trial, name, explained.emulated)
            emulated += [name] if explained.emulated else []
        for floor in FLOORS:
            contenders[floor]()
        facts = {"ranks": world.size, **shape._asdict(), "precision": self._precision}
        facts |= {"skipped": skipped, "emulated": emulated, "bytes_sent": sent}
        records = []
        for mode in ("eager", "graph") if world.device.type == "cuda" else ("eager",):
            times = measure(world, contenders, rounds, graph=mode == "graph")
            records.append({**facts, "mode": mode, "microseconds": times})
        overlap.synchronize()
        return records

    def _collective_alone(self) -> Work:
        shape, trial = self._shape, self._trial
        device, size = self._world.device, self._world.size
        if shape.operation == "ag":
            count = bytes_sent(shape, trial, "torch", False) // max(1, size - 1)
            whole = torch.ones(size * count, dtype=torch.uint8, device=device)
            shard = whole[:count].clone()
            return lambda: all_gather_into(whole, shard)
        partial = torch.zeros(shape.m, shape.n, dtype=trial.dtype, device=device)
        if shape.operation == "ar":
            return lambda: dist.all_reduce(partial)
        share = partial[: shape.m // size].clone()
        return lambda: reduce_scatter_into(share, partial)

    def _operands(self) -> tuple[Tensor, Tensor]:
        a, (b,) = self._trial.a, self._trial.weights
        assert isinstance(a, Tensor) and isinstance(b, Tensor)
        return a, b

    def _plain(self) -> Work:
        """What a user would write with torch alone."""
        (a, b), shape, size = self._operands(), self._shape, self._world.size

        def gather() -> Tensor:
            all_gather_into(whole := a.new_empty(shape.m, shape.k), a)
            return torch.mm(whole, b)

        def scatter() -> Tensor:
            reduce_scatter_into(share := a.new_empty(shape.m // size, shape.n), torch.mm(a, b))
            return share

        def reduce() -> Tensor:
            dist.all_reduce(total := torch.mm(a, b))
            return total

        return {"ag": gather, "rs": scatter, "ar": reduce}[shape.operation]

    def _require(self, backend: str) -> None:
        if self._world.device.type != "cuda" or self._world.size == 1:
            raise Unavailable("it needs two or more ranks on GPUs")
        if reason := refusal(self._team, self._world.device, backend):
            raise Unavailable(reason)

    def _bare_cublasmp(self) -> Work:
        """The library call under "cublasmp", with no checks and a ready output."""
        self._require("cublasmp")
        (a, b), shape = self._operands(), self._shape
        if shape.n % 8 or shape.k % 8:
            raise Unavailable("n and k would need padding")
        backend = backend_for(self._team, self._world.device, CublasMp())
        assert isinstance(backend, CublasMpBackend)
        operation = Operation(1 + ("ag", "rs", "ar").index(shape.operation))
        out = a.new_empty(shape.m // (self._world.size if shape.operation == "rs" else 1), shape.n)
        route = Route(Kernel.PLAIN, a.dtype)
        call = backend.bind(operation, route, "default", out, Operand(a), Operand(b.t()))

        def work() -> Tensor:
            call()
            return out

        return work

    def _async_tp(self) -> Work:
        self._require("ring")
        if self._shape.operation == "ar":
            raise Unavailable("it has no all-reduce")
        import torch.distributed._symmetric_memory  # Registers the operators.

        (a, b), name, operators = self._operands(), self._team.group.group_name, torch.ops.symm_mem
        if self._shape.operation == "rs":
            return lambda: operators.fused_matmul_reduce_scatter(a, b, "sum", 0, name)
        return lambda: operators.fused_all_gather_matmul(a, [b], 0, name, return_A=False)[1][0]

    def _native_async_tp(self) -> Work:
        usual, shape, size = self._async_tp(), self._shape, self._world.size
        applies = shape.operation == "ag" and 2048 < shape.m <= 4096 and shape.m // size % size == 0
        if not applies or self._trial.dtype != torch.bfloat16:
            raise Unavailable(
                "torch takes this path only for BF16 all-gathers of 2049 to 4096 rows"
            )
        if shares_gpu(places(self._team, self._world.device)):
            raise Unavailable("it deadlocks on a shared GPU, where its copies need its GEMM's SMs")

        def work() -> object:
            os.environ[NATIVE_ASYNC_TP] = "1"
            try:
                return usual()
            finally:
                del os.environ[NATIVE_ASYNC_TP]

        return work
