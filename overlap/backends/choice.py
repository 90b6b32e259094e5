"""Picks the backend for a call. Every rank picks alike, since only shared facts enter."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from overlap.backends.base import Backend
from overlap.backends.cost import Form, estimates, machine_of, method_for, route_on
from overlap.backends.cublasmp.backend import CublasMpBackend
from overlap.backends.fused.backend import FusedBackend
from overlap.backends.on_torch import TorchBackend
from overlap.backends.ring import RingBackend
from overlap.backends.solo import SoloBackend
from overlap.backends.tuning.profile import tuned
from overlap.comm.team import Team
from overlap.comm.topology import common_hardware, places
from overlap.errors import UnsupportedError
from overlap.options import BACKENDS, Fused, Options
from overlap.problem import Problem

TYPES: dict[str, type[Backend[Any]]] = {
    "fused": FusedBackend,
    "ring": RingBackend,
    "cublasmp": CublasMpBackend,
    "torch": TorchBackend,
}


@dataclass(frozen=True)
class Explanation:
    backend: str
    kernel: str
    emulated: bool  # The hardware lacks the operands' format.
    passed_over: dict[str, str]  # The reason, for each of the other backends.
    transport: str | None = None  # Of "fused": "kernel" or "copies".

    def __str__(self) -> str:
        title = f"{self.backend} by {self.transport}" if self.transport else self.backend
        lines = [f"{title}: {self.kernel} ({'emulated' if self.emulated else 'native'})"]
        return "\n".join(lines + [f"  not {name}: {why}" for name, why in self.passed_over.items()])


class Choice(NamedTuple):
    options: Options
    passed_over: dict[str, str]


def refusal(team: Team, device: torch.device, name: str) -> str | None:
    return team.once(("refusal", name, device), lambda: TYPES[name].refusal(team, device))


def _estimates(team: Team, device: torch.device, problem: Problem) -> dict[str, float]:
    """In µs. Ties go to the one that is listed first."""
    if team.size == 1:
        return dict.fromkeys(("ring", "torch", "cublasmp", "fused"), 0)
    # The estimates know no link between hosts.
    if device.type != "cuda" or refusal(team, device, "ring"):
        return dict.fromkeys(TYPES, 0)
    hardware, machine = common_hardware(places(team, device)), machine_of(team, device)
    route = route_on(hardware, problem, team.size)
    has_nccl = not refusal(team, device, "torch") and "nccl" in dist.get_backend_config(team.group)
    return estimates(problem, route, machine) | ({} if has_nccl else {"torch": math.inf})


def _cheapest(team: Team, device: torch.device, problem: Problem) -> Choice:
    times = _estimates(team, device, problem)
    refusal(team, device, "fused")  # It is collective, and ranks may differ on "fused" or "ring".
    chosen, passed_over = "", {}
    for name in sorted(times, key=times.__getitem__):
        if not chosen and (reason := refusal(team, device, name)):
            passed_over[name] = reason
        elif not chosen:
            chosen = name
        elif times[chosen] < times[name] < math.inf:
            passed_over[name] = f"about {times[name]:.0f} µs, against {times[chosen]:.0f}"
        else:
            passed_over[name] = f"{chosen} comes first"
    return Choice(BACKENDS[chosen], passed_over)


def _imposed(options: Options, why: str) -> Choice:
    return Choice(options, {name: why for name in TYPES if name != options.name})


def choose(team: Team, device: torch.device, problem: Problem, named: Options | None) -> Choice:
    team.operation = problem.operation
    if named is not None:
        if reason := refusal(team, device, named.name):
            raise UnsupportedError(f'the backend "{named.name}" cannot run here: {reason}')
        return _imposed(named, "another was named")
    if (winner := tuned(team, device, problem)) and not refusal(team, device, winner.name):
        return _imposed(winner, f"the tuning profile names {winner.name}")
    return _cheapest(team, device, problem)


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
    transport = form = None
    if isinstance(options, Fused) and team.size > 1:
        transport, form, _ = method_for(problem, route, machine_of(team, device), options)
        route = RingBackend.route(problem, team.size, device) if form is Form.CHUNKS else route
    kernel = f"persistent {route}" if form is Form.PERSISTENT else str(route)
    return Explanation(options.name, kernel, route.is_emulated_on(device), passed_over, transport)
