"""Times forward plus backward through each interface and peer, after checking what each gives."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import overlap
from overlap.backends.choice import refusal
from overlap.bench.contenders import LEFT_OUT, Record, Unavailable, first_peer_call
from overlap.bench.memory import peak_bytes, saved_bytes, trim_cache
from overlap.bench.shapes import Model
from overlap.bench.timer import PATIENCE, Work, measure
from overlap.check.precisions import PRECISIONS
from overlap.comm.team import team_of
from overlap.workers import World, watch

PARTS = ("mlp", "block")
NAMED_BACKENDS = ("overlap.nn ring", "overlap.nn cublasmp")  # The others leave it to "auto".
OURS = (
    *("overlap.nn", *NAMED_BACKENDS),
    *("overlap.dtensor", "overlap.dtensor compiled", "overlap.megatron"),
)
PEERS = ("DTensor", "async-TP", "Megatron-Core")
COMPILED = ("overlap.dtensor compiled", "async-TP")
COMPILE_SECONDS = 300
FIRST_CALL_SECONDS = 60  # Imports, and our own kernels.


def _arrived(tensor: Any) -> Any:
    """DTensor hands on results whose collective is still under way."""
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor


def forward_and_backward(
    module: Callable[[Tensor], Tensor], leaves: Sequence[Tensor], given: Tensor
) -> list[Tensor]:
    """The output and each leaf's gradient. The first leaf is the input."""
    output = module(leaves[0])
    results = [output.detach(), *torch.autograd.grad(output, leaves, given)]
    return [_arrived(each) for each in results]


def expect_near(
    what: str, found: Sequence[Tensor], expected: Sequence[Tensor], bound: float
) -> None:
    for one, other in zip(found, expected, strict=True):
        error = float((one.float() - other.float()).norm() / other.float().norm())
        if not error <= bound:
            raise overlap.OverlapError(f"{what} is wrong: a relative error of {error:.2g}")


def _compiled(module: nn.Module, pipelined: bool) -> Any:
    from torch._inductor import config

    config.compile_threads = (
        1  # Or every rank starts a process for each core, to build few kernels.
    )
    # The outermost module's hooks run outside the graph, where their gather could not be fused.
    return torch.compile(
        nn.Sequential(module),
        fullgraph=True,
        dynamic=False,
        options={"_micro_pipeline_tp": pipelined},
    )


class Training:
    def __init__(self, world: World, label: str, model: Model, part: str, precision: str) -> None:
        from overlap.bench import blocks  # DTensor is slow to import.

        self._world, self._blocks = world, blocks
        self._facts = {"ranks": world.size, "label": f"{label} {part}", "tokens": model.tokens}
        self._facts["precision"] = precision
        self._scaling, dtype = PRECISIONS[precision].scaling, PRECISIONS[precision].source
        self._mesh = init_device_mesh(world.device.type, (world.size,))
        torch.manual_seed(0)
        with world.device:
            self._whole = blocks.unsharded(model, part).to(dtype)
            x, given = torch.randn(2, model.tokens, model.hidden, dtype=dtype)
        results = forward_and_backward(self._whole, [x.requires_grad_()], given)
        self._x, self._given, *self._expected = (
            each.detach().chunk(world.size)[world.rank].clone() for each in (x, given, *results)
        )
        self._x.requires_grad_()

    def _sharded(self, name: str) -> nn.Module:
        world, (interface, _, variant) = self._world, name.partition(" ")
        choices: dict[str, Any] = {"scaling": self._scaling} if name in OURS else {}
        compiled = name in COMPILED
        if name in PEERS and self._scaling:
            raise Unavailable("it has no such scaling")
        if compiled and (world.device.type != "cuda" or world.size == 1):
            raise Unavailable("it needs two or more ranks on GPUs")
        if name in NAMED_BACKENDS or name == "async-TP":
            choices["backend"] = variant or "ring"
            if reason := refusal(team_of(None), world.device, choices["backend"]):
                raise Unavailable(reason)
        if interface == "overlap.nn":
            return self._blocks.with_layers(self._whole, self._mesh, overlap.nn, choices)
        if "megatron" in name.lower():
            return self._blocks.with_layers(self._whole, self._mesh, self._megatron(name), choices)
        module = self._blocks.with_styles(
            self._whole, self._mesh, choices if name in OURS else None
        )
        if name == "async-TP":
            from torch.distributed._symmetric_memory import enable_symm_mem_for_group

            enable_symm_mem_for_group(self._mesh.get_group().group_name)  # Deprecated, yet needed.
        return _compiled(module, pipelined=name in PEERS) if compiled else module

    def _megatron(self, name: str) -> Any:
        if not find_spec("megatron") or self._world.size == 1:
            raise Unavailable("it needs megatron-core and two or more ranks")
        from megatron.core import parallel_state, tensor_parallel

        if self._world.device.type != "cuda":
            overlap.megatron.allow_cpu()
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(
                self._world.size, create_gloo_process_groups=False
            )
        return overlap.megatron if name in OURS else tensor_parallel

    @staticmethod
    def _require_fusion(work: Work) -> None:
        """The compiler falls back to plain collectives without a word."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            work()
        if not any(event.name.startswith("symm_mem::fused") for event in profile.events() or ()):
            raise Unavailable("the compiler fused no collective")

    def _saved(self, module: nn.Module) -> int:
        return saved_bytes(lambda: _arrived(module(self._x)), module.parameters())

    def _started(self, name: str) -> tuple[nn.Module, Work, list[Tensor]]:
        module = self._sharded(name)
        work = partial(forward_and_backward, module, [self._x, *module.parameters()], self._given)
        return module, work, work()[:2]

    def run(self, rounds: int, left_out: Collection[str] = ()) -> Record:
        world, contenders, skipped, memory = self._world, {}, {}, {}
        torch.compiler.reset()
        trim_cache(world)
        for name in (*OURS, *PEERS):
            seconds = COMPILE_SECONDS if name in COMPILED else FIRST_CALL_SECONDS
            watch(PATIENCE[world.device.type] + seconds, name)
            try:
                if name in left_out:
                    raise Unavailable(LEFT_OUT)
                start = partial(self._started, name)
                module, work, results = first_peer_call(world, start) if name in PEERS else start()
                expect_near(name, results, self._expected, 0.2 if self._scaling else 0.03)
                if name == "async-TP":
                    self._require_fusion(work)
            except Unavailable as reason:
                skipped[name] = str(reason)
                continue
            contenders[name] = work
            memory[name] = {"saved": self._saved(module), "peak": peak_bytes(work, world.device)}
        times = measure(world, contenders, rounds)
        overlap.synchronize()
        return {**self._facts, "microseconds": times, "bytes": memory, "skipped": skipped}
