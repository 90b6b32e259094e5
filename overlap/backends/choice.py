"""Picks the backend for a call. Every rank picks alike, since only shared facts enter."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from overlap.backends.base import Backend
from overlap.backends.cublasmp import CublasMpBackend
from overlap.backends.fused import FusedBackend
from overlap.backends.ring import RingBackend
from overlap.backends.serial import SerialBackend
from overlap.backends.solo import SoloBackend
from overlap.comm.team import Team
from overlap.errors import UnsupportedError
from overlap.options import BACKENDS, Options
from overlap.problem import Problem

TYPES: dict[str, type[Backend[Any]]] = {
    "fused": FusedBackend,
    "ring": RingBackend,
    "cublasmp": CublasMpBackend,
    "torch": SerialBackend,
}

# Below either, launches and half-empty waves cost a chunked GEMM more than overlap gains.
CHUNK_ROWS = 512
CHUNK_FLOPS = 1e10


@dataclass(frozen=True)
class Explanation:
    backend: str
    kernel: str
    emulated: bool  # The hardware lacks the operands' format.
    passed_over: dict[str, str]  # The reason, for each of the other backends.
    transport: str | None = None  # Of "fused": "kernel" or "copies".

    def __str__(self) -> str:
        lines = [f"{self.backend}: {self.kernel} ({'emulated' if self.emulated else 'native'})"]
        return "\n".join(lines + [f"  not {name}: {why}" for name, why in self.passed_over.items()])


class Choice(NamedTuple):
    options: Options
    passed_over: dict[str, str]


def refusal(team: Team, device: torch.device, name: str) -> str | None:
    return team.once(("refusal", name, device), lambda: TYPES[name].refusal(team, device))


def _too_small(team: Team, device: torch.device, problem: Problem) -> str | None:
    if device.type != "cuda" or "nccl" not in dist.get_backend_config(team.group):
        return None
    rows = problem.chunk_rows(team.size)
    if rows >= CHUNK_ROWS and 2 * rows * problem.k * sum(problem.widths) >= CHUNK_FLOPS:
        return None
    return (
        f"a chunk of {rows} × {sum(problem.widths)} × {problem.k} is too small to gain by overlap"
    )


def choose(team: Team, device: torch.device, problem: Problem, named: Options | None) -> Choice:
    if named is not None:
        if reason := refusal(team, device, named.name):
            raise UnsupportedError(f'the backend "{named.name}" cannot run here: {reason}')
        return Choice(named, {name: "another was named" for name in TYPES if name != named.name})
    too_small = _too_small(team, device, problem)
    chosen, passed_over = None, {}
    for name in TYPES:
        if chosen:
            passed_over[name] = f"{chosen} comes first"
        elif name != "torch" and (reason := too_small or refusal(team, device, name)):
            passed_over[name] = reason
        else:
            chosen = name
    assert chosen is not None
    return Choice(BACKENDS[chosen], passed_over)


def _type_for(team: Team, options: Options) -> type[Backend[Any]]:
    return SoloBackend if team.size == 1 else TYPES[options.name]


def backend_for(team: Team, device: torch.device, options: Options) -> Backend[Any]:
    kind = _type_for(team, options)
    return team.once((kind, device), lambda: kind(team, device))


def explanation(
    team: Team, device: torch.device, problem: Problem, named: Options | None
) -> Explanation:
    options, passed_over = choose(team, device, problem, named)
    route = _type_for(team, options).route(problem, team.size, device)
    return Explanation(options.name, str(route), route.is_emulated_on(device), passed_over)
