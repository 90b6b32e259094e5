"""One of our kernels beside its baselines, on a whole GPU."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.bench.contenders import Record
from overlap.bench.timer import Work, measure
from overlap.workers import World

NO_TORCHAO = "torchao is not installed"


class Baseline(NamedTuple):
    name: str
    work: Work | None  # None without torchao.
    target: float | None  # For its time over ours.
    time_factor: float = 1.0  # Brings it to the same number of bytes.


class Contest(NamedTuple):
    label: str
    shape: tuple[int, ...]
    ours: Work
    baselines: list[Baseline]
    modes: tuple[str, ...] = ("graph",)
    precision: str | None = None  # Set where contests are summarised together.
    tiles: Mapping[str, Work] = {}  # Ours again, with each tile forced.


def random_matrix(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def run(device: torch.device, contest: Contest, rounds: int) -> Iterator[Record]:
    contenders = {"ours": contest.ours}
    contenders |= {each.name: each.work for each in contest.baselines if each.work}
    contenders |= contest.tiles
    for work in contenders.values():
        work()
    timed = {
        m: measure(World(0, 1, device), contenders, rounds, m == "graph") for m in contest.modes
    }
    for (mode, times), baseline in itertools.product(timed.items(), contest.baselines):
        theirs = times[baseline.name] * baseline.time_factor if baseline.work else None
        yield {
            "label": contest.label,
            "shape": contest.shape,
            "mode": mode,
            "precision": contest.precision,
            "tiles": {tile: times[tile] for tile in contest.tiles},
            "microseconds": {"ours": times["ours"], "baseline": theirs},
            "baseline": baseline.name,
            "target": baseline.target,
            "skipped": None if baseline.work else NO_TORCHAO,
        }
