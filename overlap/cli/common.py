"""What the commands have in common."""

import argparse
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from overlap.comm.team import team_of
from overlap.comm.topology import places, shares_gpu
from overlap.errors import OverlapError
from overlap.workers import CPU_RIG, World

Report = dict[str, Any]


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def wants_gpu(arguments: argparse.Namespace) -> bool:
    return arguments.device != "cpu" and torch.cuda.is_available()


def check_new_file(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise OverlapError(f"cannot write {path}: name a file in a folder that exists")


def progress[Item](
    items: Iterable[Item], total: int, title: str, shown: bool = True
) -> Iterable[Item]:
    console = Console(stderr=True)
    hidden = not (shown and console.is_terminal)
    # A refreshing thread would compete with the calls being timed.
    return track(
        items, title, total, auto_refresh=False, console=console, transient=True, disable=hidden
    )


def rig_of(world: World) -> str:
    if world.device.type != "cuda":
        return CPU_RIG
    name = torch.cuda.get_device_name(world.device)
    if shares_gpu(places(team_of(None), world.device)):
        return f"a SHARED {name}: this shows overheads, not overlap"
    return f"{world.size} × {name}"
