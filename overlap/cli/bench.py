"""Time the backends beside their peers."""

import argparse
import itertools
import os
import re
from functools import partial

import torch

import overlap
from overlap.bench import kernels, slow_link, tables, training
from overlap.bench.comparison import BACKENDS, PEERS, Comparison
from overlap.bench.shapes import MODELS, WIDENED, Model, Shape
from overlap.check.precisions import PRECISIONS
from overlap.cli.common import Report, positive, progress, rig_of
from overlap.cli.info import versions
from overlap.workers import World, joined, local_device


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x×,][1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"{text} is not MxNxK, such as 4096x3584x4096")
    return tuple(map(int, re.split("[x×,]", text)))


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    """What `shapes_for` and `check_arguments` read, and the number of rounds."""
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    parser.add_argument(
        "--skip",
        nargs="+",
        choices=[
            name
            for name in dict.fromkeys((*BACKENDS, *PEERS, *training.OURS, *training.PEERS))
            if name != "torch"
        ],
        default=[],
        metavar="NAME",
        help="leave out these columns",
    )
    parser.add_argument(
        "--training",
        nargs="*",
        choices=training.PARTS,
        help="time forward plus backward of a preset's MLP and whole block (default: both)",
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


def _models_for(arguments: argparse.Namespace, ranks: int) -> dict[str, Model]:
    plain = [name for name, each in PRECISIONS.items() if not each.a.scaling and not each.b.scaling]
    if arguments.shape or not set(arguments.scaling) <= set(plain):
        raise overlap.OverlapError(f"--training takes presets, and --scaling {', '.join(plain)}")
    models = {}
    for name in arguments.preset:
        model = MODELS[name]
        if (heads := (model.qkv - model.hidden) // 2 // model.head) % ranks:
            raise overlap.OverlapError(
                f"{ranks} ranks cannot share the {heads} key heads of {name}"
            )
        models[name] = model._replace(tokens=(arguments.tokens or model.tokens) // ranks * ranks)
    return models


def check_arguments(arguments: argparse.Namespace, ranks: int) -> None:
    """Of a comparison. It also fills in the default preset."""
    if not arguments.shape and not arguments.preset:
        on_gpu = arguments.device != "cpu" and torch.cuda.is_available()
        arguments.preset = ["llama3-8b" if on_gpu else "tiny"]
    shapes_for(arguments, ranks, [])
    if getattr(arguments, "training", None) is not None:
        _models_for(arguments, ranks)


def _train(arguments: argparse.Namespace, world: World) -> list[tables.Record]:
    models, parts = _models_for(arguments, world.size), arguments.training or training.PARTS
    runs = list(itertools.product(models, parts, arguments.scaling))
    return [
        training.Training(world, name, models[name], *run).run(arguments.rounds, arguments.skip)
        for name, *run in progress(runs, len(runs), "Timing", world.rank == 0)
    ]


def _multiply(arguments: argparse.Namespace, world: World) -> list[tables.Record]:
    runs = list(itertools.product(arguments.scaling, shapes_for(arguments, world.size, [])))
    return [
        record
        for precision, shape in progress(runs, len(runs), "Timing", world.rank == 0)
        for record in Comparison(world, shape, precision).run(arguments.rounds, arguments.skip)
    ]


def _compare(arguments: argparse.Namespace) -> Report:
    with joined(arguments.device) as world:
        overlap.configure(timeout=60)
        rig = rig_of(world)
        check_arguments(arguments, world.size)
        trains = arguments.training is not None
        records = (_train if trains else _multiply)(arguments, world)
        if world.rank == 0:
            (tables.print_training if trains else tables.print_comparison)(records, rig)
    return {"rig": rig, "ranks": world.size, "records": records}


def _slow_link(arguments: argparse.Namespace, device: torch.device) -> Report:
    if "ar" in arguments.op:
        raise overlap.OverlapError("the slow link runs ag and rs, not ar")
    real = MODELS["llama3-70b"].shapes(slow_link.RANKS, arguments.tokens)
    defaults = {"widened": WIDENED, "scaled": real}
    forms = arguments.slow_link or defaults
    if arguments.training is None:
        runs = [
            partial(slow_link.run, device, shape, precision, form)
            for form in forms
            for shape in shapes_for(arguments, slow_link.RANKS, defaults[form])
            for precision in arguments.scaling
        ]
    elif (
        arguments.shape
        or arguments.preset
        or arguments.scaling != ["bf16"]
        or "block" in arguments.training
    ):
        raise overlap.OverlapError("on the slow link, --training runs each form's own MLP in bf16")
    else:
        mlps = {"widened": WIDENED, "scaled": real[1::2]}
        runs = [partial(slow_link.run_mlp, device, mlps[form], form) for form in forms]
    records = [
        record
        for run in progress(runs, len(runs), "Timing")
        for record in run(rounds=arguments.rounds)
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
    elif arguments.kernels and arguments.training is not None:
        raise overlap.OverlapError("--kernels has no --training form")
    else:
        report = (_kernels if arguments.kernels else _slow_link)(arguments, device)
    return {"ok": True, "versions": versions(), **report}
