"""Times every backend and peer on one shape, after checking what each returns."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import overlap
from overlap.bench.contenders import (
    LEFT_OUT,
    Record,
    Unavailable,
    choice_of,
    explained_call,
    first_peer_call,
    verify,
)
from overlap.bench.memory import trim_cache
from overlap.bench.peers import BARE, PEERS, Peers, TorchProduct, is_per_tensor_fp8
from overlap.bench.shapes import Shape
from overlap.bench.timer import CALLS_PER_ROUND, PATIENCE, Work, measure
from overlap.check.cases import Case
from overlap.check.operands import in_format
from overlap.check.precisions import PRECISIONS
from overlap.check.trial import Trial
from overlap.comm.collectives import all_gather_into, reduce_scatter_into
from overlap.comm.team import team_of
from overlap.comm.topology import places, shares_gpu
from overlap.formats import BLOCK, E5M2
from overlap.matmul.operand import Input
from overlap.options import Fused, Options, Torch
from overlap.workers import World, watch

BACKENDS: dict[str, str | Options] = {
    "auto": "auto",
    "fused kernel": Fused("kernel"),
    "fused copies": Fused("copies"),
    "ring": "ring",
    "cublasmp": "cublasmp",
    "torch": Torch(chunks=1),
    "torch pipelined": Torch(chunks=4),
}
FLOORS = ("gemm", "collective")
HOST_FLOOR = "torch.mm"
MODES = ("eager", "graph", "host")
FLOPS_PER_ROUND = 8e12  # Over all ranks. Long calls need fewer repeats.


class SharedScaleTrial(Trial):
    """Every rank's `a` has the same per-tensor scale, as the peers' all-gathers require."""

    def as_a(self, values: Tensor, rank: int) -> Input:
        return in_format(values, self.precision.a, scale=1 / 32)


def trial_for(
    shape: Shape,
    precision: str,
    group: Any,
    world: World,
    quantise_a: bool,
    kind: type[Trial] = Trial,
) -> Trial:
    """Weights are quantised beforehand, as a trainer does once a step."""
    formats = PRECISIONS[precision].beforehand(a=quantise_a)
    case = Case(shape.operation, "bench", precision)
    return kind(case, group, world.rank, world.size, world.device, shape.sizes(world.size), formats)


def gemm_alone(shape: Shape, precision: str, device: torch.device) -> Work:
    """On operands that are already gathered and quantised. It is torch's, where torch has it."""
    whole = trial_for(shape._replace(operation="gemm"), precision, None, World(0, 1, device), True)
    formats, aligned = whole.precision, shape.n % 16 == shape.k % 16 == 0
    scaled = is_per_tensor_fp8(formats) and not formats.a.dtype == formats.b.dtype == E5M2
    if device.type == "cuda" and (
        not formats.quantised or (scaled and aligned and not whole.explain("local").emulated)
    ):
        product = TorchProduct(whole)
        return partial(product.mm, product.a, product.b)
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
        self._fp8 = is_per_tensor_fp8(PRECISIONS[precision])
        self._facts: Record = {"ranks": world.size, **shape._asdict(), "precision": precision}
        self._facts |= {"auto": None, "skipped": {}, "emulated": [], "bytes_sent": {}}

    def run(
        self, rounds: int, left_out: Collection[str] = (), modes: Sequence[str] | None = None
    ) -> list[Record]:
        """A record for each mode. On a GPU the default is all, with "host" for small shapes."""
        world, shape = self._world, self._shape
        if modes is None and world.device.type == "cuda":
            modes = [mode for mode in MODES if mode != "host" or shape.is_small]
        floors, contenders = self._checked(left_out)
        trim_cache(world)
        flops = 2 * shape.m * shape.n * shape.k * world.size
        calls = max(2, min(CALLS_PER_ROUND, round(FLOPS_PER_ROUND / max(1, flops))))
        records = []
        for mode in modes or ["eager"]:
            beside = {HOST_FLOOR: self._torch_mm()} if mode == "host" else floors
            for work in beside.values():
                work()
            times = measure(
                world,
                beside | contenders,
                rounds,
                mode == "graph",
                host=mode == "host",
                calls=calls,
            )
            records.append({**self._facts, "mode": mode, "microseconds": times})
        overlap.synchronize()
        trim_cache(world)
        return records

    def _checked(self, left_out: Collection[str]) -> tuple[dict[str, Work], dict[str, Work]]:
        """The floors and the contenders. All share one reference, which is freed on return."""
        world, shape, facts = self._world, self._shape, self._facts
        watch(PATIENCE[world.device.type], f"making the operands of {shape}")
        kind = SharedScaleTrial if self._fp8 else Trial
        trial = trial_for(shape, self._precision, None, world, self._fp8, kind)
        floors = {"gemm": gemm_alone(shape, self._precision, world.device)}
        if "collective" not in left_out:
            floors["collective"] = self._collective_alone(trial)
        contenders = {}
        for name in (*BACKENDS, *PEERS):
            # A first call may compile kernels, on every rank at once.
            watch(2 * PATIENCE[world.device.type], f"{name} on {shape}")
            try:
                if name in left_out:
                    raise Unavailable(LEFT_OUT)
                self._refuse_what_hangs(name)
                work, explained = explained_call(trial, BACKENDS.get(name, "torch"))
                if name in PEERS:
                    work, result = first_peer_call(world, partial(self._start_peer, trial, name))
                else:
                    result = work()
            except Unavailable as reason:
                facts["skipped"][name] = str(reason)
                continue
            verify(trial, result, explained.kernel, f"{name} on {shape}")
            contenders[name] = work
            backend = explained.backend
            facts["bytes_sent"][name] = bytes_sent(shape, trial, backend, explained.emulated)
            facts["emulated"] += [name] if explained.emulated else []
            if name == "auto":
                facts["auto"] = choice_of(explained)
        return floors, contenders

    def _start_peer(self, trial: Trial, name: str) -> tuple[Work, object]:
        work = Peers(trial, self._shape).work(name)
        return work, work()

    def _refuse_what_hangs(self, name: str) -> None:
        world, on_cublasmp = self._world, name in ("cublasmp", *BARE)
        risky = on_cublasmp and self._fp8 and self._shape.operation == "ar" and world.size > 4
        if risky and shares_gpu(places(team_of(None), world.device)):
            raise Unavailable("its FP8 all-reduce hangs when this many ranks share a GPU")

    def _torch_mm(self) -> Work:
        shape, dtype = self._shape, PRECISIONS[self._precision].source
        a, weight = (
            torch.randn(rows, shape.k, dtype=dtype, device=self._world.device)
            for rows in (shape.m, shape.n)
        )
        return partial(torch.mm, a, weight.t())

    def _collective_alone(self, trial: Trial) -> Work:
        shape, device, size = self._shape, self._world.device, self._world.size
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
