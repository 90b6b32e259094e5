"""The slow-link rig: how much of a transfer over PCIe hides behind its GEMM."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from overlap import _C
from overlap.bench.comparison import bytes_sent, gemm_alone, trial_for
from overlap.bench.contenders import (
    LEFT_OUT,
    Record,
    Unavailable,
    choice_of,
    explained_call,
    verify,
)
from overlap.bench.shapes import Shape
from overlap.bench.stand_ins import RANKS, SlowLink, StandInGroup
from overlap.bench.timer import Work, measure
from overlap.bench.training import expect_near, forward_and_backward
from overlap.check.trial import FUNCTIONS, Trial
from overlap.comm.operation import Operation
from overlap.options import Fused, Options
from overlap.plan.program import Builder
from overlap.workers import World

BACKENDS: dict[str, str | Options] = {
    "ring": "ring",
    "fused copies": Fused("copies"),
    "auto": "auto",
}
NVLINK_OVER_PCIE = 7
POISON = 0xFF
MLP_TRANSFERS = 5  # Two forward; backward, their mirrors and the input again.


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
    """Returns how many bytes of each message cross: a seventh if "scaled", and else all."""
    crossing = message // NVLINK_OVER_PCIE // 256 * 256 if form == "scaled" else link.slot_bytes
    link.inbox.copy_(link.inbound)
    link.let_cross(crossing, both_ways=form != "one-way")
    return crossing


def _timed(
    link: SlowLink,
    floors: dict[str, Work],
    contenders: dict[str, Work],
    facts: Record,
    rounds: int,
    modes: Collection[str],
) -> list[Record]:
    for work in floors.values():
        work()
    records = []
    for mode in modes:
        times = measure(World(0, 1, link.device), floors | contenders, rounds, mode == "graph")
        apart = (times["gemm"], times["transfer"])
        record = {**facts, "mode": mode, "microseconds": times}
        record["hidden"] = {name: (sum(apart) - times[name]) / min(apart) for name in contenders}
        record["over_floor"] = {name: times[name] / max(apart) for name in contenders}
        records.append(record)
    link.raise_fault()
    return records


def run(
    device: torch.device,
    shape: Shape,
    precision: str,
    form: str,
    rounds: int,
    left_out: Collection[str],
    modes: Collection[str],
) -> list[Record]:
    group = StandInGroup(device)
    link = group.link
    trial = trial_for(shape, precision, group, World(0, RANKS, device), quantise_a=True)
    facts: Record = {"ranks": RANKS, **shape._asdict(), "precision": precision, "form": form}
    facts |= {"auto": None, "skipped": {}, "emulated": trial.explain("ring").emulated}
    contenders, kernels = {}, {}
    for name, backend in BACKENDS.items():
        try:
            if name in left_out:
                raise Unavailable(LEFT_OUT)
            work, explained = explained_call(trial, backend)
            if name == "auto":
                facts["auto"] = choice_of(explained)
            if explained.transport == "kernel":
                raise Unavailable('it takes the transport "kernel", and the stand-ins need copies')
        except Unavailable as reason:
            facts["skipped"][name] = str(reason)
            continue
        work()  # The inbox must have its final size before it holds the peers' messages.
        link.synchronize()
        contenders[name], kernels[name] = work, explained.kernel

    _record_peers(trial, group)
    message = bytes_sent(shape, trial, "ring", False) // (RANKS - 1)
    crossing = _open(link, message, form)
    for name, work in contenders.items():
        link.inbox[:, :crossing] = POISON
        verify(trial, work(), kernels[name], f"{name} on {shape}")
    floors = {"gemm": gemm_alone(shape, precision, device)}
    floors["transfer"] = _transfer_alone(link, message)
    facts["bytes_sent"] = min(message, crossing) * (RANKS - 1)
    return _timed(link, floors, contenders, facts, rounds, modes)


def run_mlp(
    device: torch.device,
    shapes: list[Shape],
    form: str,
    rounds: int,
    left_out: Collection[str],
    modes: Collection[str],
) -> list[Record]:
    """Forward plus backward in BF16. A stand-in sends the same rows in all five transfers."""
    up, down = shapes
    group, rows = StandInGroup(device), up.m // RANKS
    link = group.link

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device) * scale).bfloat16()

    weights = [random(each.n, each.k, scale=each.k**-0.5).requires_grad_() for each in (up, down)]
    x, given = random(rows, up.k).requires_grad_(), random(rows, up.k)
    theirs = random(RANKS - 1, rows, up.k, scale=0.25)

    def mlp(first: Any, second: Any, tokens: Tensor) -> Any:
        hidden = first(tokens, weights[0].t())
        gate = functional.silu(hidden[:, : down.k])
        return second(gate if up.n == down.k else gate * hidden[:, down.k :], weights[1].t())

    def step_on(backend: str | Options) -> partial[list[Tensor]]:
        gather, scatter = (
            partial(FUNCTIONS[each.operation], group=group, backend=backend) for each in shapes
        )
        return partial(forward_and_backward, partial(mlp, gather, scatter), [x, *weights], given)

    # "auto" could take the transport "kernel" for any of the five, which the stand-ins lack.
    names = [name for name in BACKENDS if name != "auto"]
    steps = {name: step_on(BACKENDS[name]) for name in names if name not in left_out}
    whole_x, whole_given = (torch.cat([own.detach(), *theirs]) for own in (x, given))
    leaves = [whole_x.requires_grad_(), *weights]
    alone = partial(forward_and_backward, partial(mlp, torch.mm, torch.mm), leaves, whole_given)
    expected = alone()
    expected[:2] = (summand[:rows] + theirs.float().sum(0) for summand in expected[:2])

    for step in steps.values():
        step()
        link.synchronize()
    link.reserve(x.nbytes)
    link.inbound[1:, : x.nbytes] = theirs.flatten(1).view(torch.uint8)
    crossing = _open(link, x.nbytes, form)
    for name, step in steps.items():
        link.inbox[:, :crossing] = POISON
        expect_near(name, step(), expected, 0.02)
    transfer = _transfer_alone(link, x.nbytes)

    def transfers() -> None:
        for _ in range(MLP_TRANSFERS):
            transfer()

    facts = {"ranks": RANKS, **up._replace(operation="mlp", label="and backward")._asdict()}
    facts |= {"precision": "bf16", "form": form, "emulated": False, "auto": None}
    facts["skipped"] = {name: LEFT_OUT for name in names if name in left_out}
    facts["bytes_sent"] = MLP_TRANSFERS * min(x.nbytes, crossing) * (RANKS - 1)
    return _timed(link, {"gemm": alone, "transfer": transfers}, {**steps}, facts, rounds, modes)
