"""Time the backends beside their peers."""

import argparse
import itertools
import os
import re

import torch

import overlap
from overlap.bench import kernels, slow_link, tables
from overlap.bench.comparison import BACKENDS, PEERS, Comparison
from overlap.bench.shapes import MODELS, WIDENED, Shape
from overlap.check.precisions import PRECISIONS
from overlap.cli.common import Report, positive, progress, rig_of
from overlap.cli.info import versions
from overlap.workers import joined, local_device


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x×,][1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"{text} is not MxNxK, such as 4096x3584x4096")
    return tuple(map(int, re.split("[x×,]", text)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preset", nargs="+", choices=MODELS, help="default: llama3-8b, or tiny on the CPU"
    )
    parser.add_argument("--tokens", type=positive(int), help="replaces the presets' token count")
    parser.add_argument(
        "--shape", nargs="+", type=_sizes, metavar="MxNxK", help="one rank's GEMM, with all M rows"
    )
    parser.add_argument(
        "--op", nargs="+", choices=("ag", "rs", "ar"), default=["ag", "rs"], help="default: ag rs"
    )
    parser.add_argument(
        "--scaling",
        "--precision",
        nargs="+",
        choices=PRECISIONS,
        default=["bf16"],
        metavar="NAME",
        help=f"default: bf16; any of {', '.join(PRECISIONS)}",
    )
    parser.add_argument("--rounds", type=positive(int), default=7, help="default: 7")
    parser.add_argument(
        "--skip",
        nargs="+",
        choices=[name for name in (*BACKENDS, *PEERS) if name != "torch"],
        default=[],
        metavar="NAME",
        help="leave out these columns",
    )
    rigs = parser.add_mutually_exclusive_group()
    rigs.add_argument(
        "--slow-link",
        nargs="*",
        choices=("widened", "scaled"),
        help="measure overlap with one GPU and stand-in peers behind PCIe (default: both forms)",
    )
    rigs.add_argument("--kernels", action="store_true", help="time casts and local GEMMs instead")


def compares(arguments: argparse.Namespace) -> bool:
    return arguments.slow_link is None and not arguments.kernels


def shapes_for(arguments: argparse.Namespace, ranks: int, default: list[Shape]) -> list[Shape]:
    if (arguments.tokens or ranks) < ranks:
        raise overlap.OverlapError(f"--tokens {arguments.tokens} is too few for {ranks} ranks")
    shapes = [
        shape._replace(label=f"{name} {shape.label}")
        for name in arguments.preset or []
        for shape in MODELS[name].shapes(ranks, arguments.tokens)
    ]
    for operation, (m, n, k) in itertools.product(("ag", "rs"), arguments.shape or []):
        if m % ranks:
            raise overlap.OverlapError(
                f"--shape {m}x{n}x{k}: M must be a multiple of {ranks} ranks"
            )
        shapes.append(Shape("", operation, m, n, k))
    shapes = shapes or default
    shapes = shapes + [
        shape._replace(operation="ar") for shape in shapes if shape.operation == "rs"
    ]
    return [shape for shape in shapes if shape.operation in arguments.op]


def _compare(arguments: argparse.Namespace) -> Report:
    with joined(arguments.device) as world:
        overlap.configure(timeout=60)
        rig = rig_of(world)
        if not arguments.shape and not arguments.preset:
            arguments.preset = ["llama3-8b" if world.device.type == "cuda" else "tiny"]
        runs = list(itertools.product(arguments.scaling, shapes_for(arguments, world.size, [])))
        records = [
            record
            for precision, shape in progress(runs, len(runs), "Timing", world.rank == 0)
            for record in Comparison(world, shape, precision).run(arguments.rounds, arguments.skip)
        ]
        if world.rank == 0:
            tables.print_comparison(records, rig)
    return {"rig": rig, "ranks": world.size, "records": records}


def _slow_link(arguments: argparse.Namespace, device: torch.device) -> Report:
    if "ar" in arguments.op:
        raise overlap.OverlapError("the slow link runs ag and rs, not ar")
    real = MODELS["llama3-70b"].shapes(slow_link.RANKS, arguments.tokens)
    runs = [
        (shape, precision, form)
        for form in arguments.slow_link or ("widened", "scaled")
        for shape in shapes_for(arguments, slow_link.RANKS, WIDENED if form == "widened" else real)
        for precision in arguments.scaling
    ]
    records = [
        record
        for run in progress(runs, len(runs), "Timing")
        for record in slow_link.run(device, *run, arguments.rounds)
    ]
    connections = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    rig = f"{torch.cuda.get_device_name(device)}, CUDA_DEVICE_MAX_CONNECTIONS={connections}"
    tables.print_slow_link(records, rig)
    return {"rig": f"slow link on {rig}", "records": records}


def _kernels(arguments: argparse.Namespace, device: torch.device) -> Report:
    groups = kernels.groups()
    records = [
        record
        for contests in progress(groups, len(groups), "Timing")
        for contest in contests()
        for record in kernels.run(device, contest, arguments.rounds)
    ]
    rig = torch.cuda.get_device_name(device)
    tables.print_kernels(records, rig)
    return {"rig": rig, "records": records}


def run(arguments: argparse.Namespace) -> Report:
    if compares(arguments):
        report = _compare(arguments)
    elif (device := local_device(arguments.device)).type != "cuda":
        raise overlap.UnsupportedError("--slow-link and --kernels need a GPU")
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1 or arguments.nproc:
        raise overlap.UnsupportedError(
            "--slow-link and --kernels run in one process, on a whole GPU"
        )
    else:
        report = (_kernels if arguments.kernels else _slow_link)(arguments, device)
    return {"ok": True, "versions": versions(), **report}
