"""The slow-link rig: one real rank on a whole GPU, with stand-in peers in pinned host memory.

The product's own schedule runs on a transport whose messages cross PCIe in both directions, so
copy engines and back-pressure are real.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import overlap
from overlap import _C
from overlap.bench.comparison import bytes_sent, gemm_alone, trial_for
from overlap.bench.shapes import Shape
from overlap.bench.timer import Work, measure
from overlap.bench.training import expect_near, forward_and_backward
from overlap.check.trial import FUNCTIONS, Trial
from overlap.check.verdict import Mismatch
from overlap.comm.link import Link
from overlap.comm.memory import SharedBuffer
from overlap.comm.operation import Operation
from overlap.comm.team import TEAMS, Team
from overlap.plan.program import Builder
from overlap.workers import World

RANKS = 8
NVLINK_OVER_PCIE = 7
POISON = 0xFF
MLP_TRANSFERS = 5  # Two forward; backward, their mirrors and the input again.


class SlowLink(Link):
    transport: _C.SlowLinkTransport

    def _connect(self) -> _C.Transport:
        self._flags = torch.zeros(_C.CONTROL_BYTES, dtype=torch.uint8, device=self.device)
        return _C.SlowLinkTransport(self.team.size, self._flags.data_ptr(), *self._cuda_parts())

    def _meet(self) -> None:
        """The stand-ins are always ready."""

    def _allocate_inbox(self, slot_bytes: int) -> SharedBuffer:
        self.inbox = torch.empty(self.team.size, slot_bytes, dtype=torch.uint8, device=self.device)
        self.outbound, self.inbound = (
            torch.empty_like(self.inbox, device="cpu", pin_memory=True) for _ in range(2)
        )
        self.let_cross(slot_bytes)
        peers = [self.outbound.data_ptr()] * (self.team.size - 1)
        return SharedBuffer([self.inbox.data_ptr(), *peers], None)

    def let_cross(self, nbytes: int) -> None:
        """Only the first `nbytes` of each message cross the link from now on."""
        buffers = (self.outbound.data_ptr(), self.inbound.data_ptr(), self.inbox.data_ptr())
        self.transport.set_route(buffers[0], buffers[1], buffers[2], self.inbox.shape[1], nbytes)


class StandInGroup:
    """Passed as `group`, it sends the "ring" backend over the slow link."""

    def __init__(self, device: torch.device) -> None:
        team = TEAMS[self] = Team(self, dist.HashStore(), list(range(RANKS)), 0, timeout=10)
        team.once(("refusal", "ring", device), lambda: None)
        self.link = team.once(("link", device), lambda: SlowLink(team, device))


def _record_peers(trial: Trial, group: StandInGroup) -> None:
    """Has this rank play each peer once, and keeps what it sent as that peer's message."""
    function, link = FUNCTIONS[trial.case.operation], group.link
    for step in range(1, RANKS):
        values = trial.values_of_a(step)
        if trial.case.operation == "rs":
            # The peer sends its first rows to us. At this step we send the rows of rank -step.
            values = values.roll(-step * len(values) // RANKS, 0)
        a, b = trial.as_a(values, step), trial.weight(step)
        function(a, b, group=group, backend="ring", scaling=trial.precision.scaling)
        link.synchronize()
        link.inbound[step] = link.outbound[step]


def _transfer_alone(link: SlowLink, nbytes: int) -> Work:
    """The same schedule with no GEMM."""
    source = torch.zeros(nbytes, dtype=torch.uint8, device=link.device)
    builder = Builder(link.device, (source,))
    address = builder.matrix().address
    messages = [[_C.Piece(link.destination(step), address, nbytes)] for step in range(RANKS)]
    signature = link.signature(Operation.ALL_GATHER, None)
    exchange = _C.Exchange(_C.ExchangeKind.SCATTER, signature, 1, [], [[]] * RANKS, messages, [])
    program = builder.finish(_C.Schedule(link.transport, [exchange], []))
    return lambda: program((source,))


def _open(link: SlowLink, message: int, form: str) -> int:
    """Returns how many bytes of each message cross: all if "widened", a seventh if "scaled"."""
    crossing = link.slot_bytes if form == "widened" else message // NVLINK_OVER_PCIE // 256 * 256
    link.inbox.copy_(link.inbound)
    link.let_cross(crossing)
    return crossing


def _timed(
    link: SlowLink, works: dict[str, Work], facts: dict[str, Any], rounds: int
) -> list[dict[str, Any]]:
    records = []
    for mode in ("eager", "graph"):
        times = measure(World(0, 1, link.device), works, rounds, graph=mode == "graph")
        apart = (times["gemm"], times["transfer"])
        hidden = (sum(apart) - times["ring"]) / min(apart)
        records.append({**facts, "mode": mode, "microseconds": times, "hidden": hidden})
    link.raise_fault()
    return records


def run(
    device: torch.device, shape: Shape, precision: str, form: str, rounds: int
) -> list[dict[str, Any]]:
    group = StandInGroup(device)
    link = group.link
    trial = trial_for(shape, precision, group, World(0, RANKS, device), quantise_a=True)
    _record_peers(trial, group)
    message = bytes_sent(shape, trial, "ring", False) // (RANKS - 1)
    crossing = _open(link, message, form)

    rings = {"ring": trial.caller("ring"), "one stream": trial.caller(overlap.Ring(streams=1))}
    explained = trial.explain("ring")
    for name, work in rings.items():
        link.inbox[:, :crossing] = POISON
        try:
            trial.verify(work(), explained.kernel)
        except Mismatch as error:
            raise overlap.OverlapError(f"{name} is wrong on {shape}: {error}") from error
    floors = {"gemm": gemm_alone(shape, precision, device)}
    floors["transfer"] = _transfer_alone(link, message)
    for work in floors.values():
        work()
    facts = {"ranks": RANKS, **shape._asdict(), "precision": precision, "form": form}
    facts |= {"emulated": explained.emulated, "bytes_sent": min(message, crossing) * (RANKS - 1)}
    return _timed(link, floors | rings, facts, rounds)


def run_mlp(
    device: torch.device, shapes: list[Shape], form: str, rounds: int
) -> list[dict[str, Any]]:
    """Forward plus backward in BF16. A stand-in sends the same rows in all five transfers."""
    up, down = shapes
    group, rows = StandInGroup(device), up.m // RANKS
    link, ring = group.link, {"group": group, "backend": "ring"}

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device) * scale).bfloat16()

    weights = [random(each.n, each.k, scale=each.k**-0.5).requires_grad_() for each in (up, down)]
    x, given = random(rows, up.k).requires_grad_(), random(rows, up.k)
    theirs = random(RANKS - 1, rows, up.k, scale=0.25)

    def mlp(first: Any, second: Any, tokens: Tensor) -> Any:
        hidden = first(tokens, weights[0].t())
        gate = functional.silu(hidden[:, : down.k])
        return second(gate if up.n == down.k else gate * hidden[:, down.k :], weights[1].t())

    gather, scatter = (partial(FUNCTIONS[each.operation], **ring) for each in (up, down))
    overlapped = partial(forward_and_backward, partial(mlp, gather, scatter), [x, *weights], given)
    whole_x, whole_given = (torch.cat([own.detach(), *theirs]) for own in (x, given))
    leaves = [whole_x.requires_grad_(), *weights]
    alone = partial(forward_and_backward, partial(mlp, torch.mm, torch.mm), leaves, whole_given)
    expected = alone()
    expected[:2] = (summand[:rows] + theirs.float().sum(0) for summand in expected[:2])

    overlapped()
    link.synchronize()
    link.inbound[1:, : x.nbytes] = theirs.flatten(1).view(torch.uint8)
    crossing = _open(link, x.nbytes, form)
    link.inbox[:, :crossing] = POISON
    expect_near("ring", overlapped(), expected, 0.02)
    transfer = _transfer_alone(link, x.nbytes)

    def transfers() -> None:
        for _ in range(MLP_TRANSFERS):
            transfer()

    facts = {"ranks": RANKS, **up._replace(operation="mlp", label="and backward")._asdict()}
    facts |= {"precision": "bf16", "form": form, "emulated": False}
    facts["bytes_sent"] = MLP_TRANSFERS * min(x.nbytes, crossing) * (RANKS - 1)
    return _timed(link, {"gemm": alone, "transfer": transfers, "ring": overlapped}, facts, rounds)
