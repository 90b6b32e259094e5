"""Time the backends beside their peers."""

import argparse
import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import overlap
from overlap.bench import contest, fused_gemm, kernels, plots, reports, slow_link, training
from overlap.bench.columns import NAMES, left_out
from overlap.bench.comparison import MODES, Comparison
from overlap.bench.contenders import Record
from overlap.bench.shapes import MODELS, WIDENED, Model
from overlap.bench.timeline import recorded
from overlap.check.precisions import PRECISIONS
from overlap.cli.common import Report, check_new_file, progress, rig_of, wants_gpu
from overlap.cli.info import versions
from overlap.cli.shapes import add_shape_arguments, check_shape_arguments, shapes_for
from overlap.launchers import launcher, local_device
from overlap.tracing import named_range
from overlap.workers import World, joined


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    for flag, effect in (("--skip", "leave out these columns"), ("--only", "time only these")):
        parser.add_argument(flag, nargs="+", choices=NAMES, default=[], metavar="NAME", help=effect)
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: all that apply")
    parser.add_argument("--plot", type=Path, metavar="FOLDER", help="draw the comparison here")
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="write rank 0's timeline for ui.perfetto.dev; times one round, under the profiler",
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
        choices=("widened", "one-way", "scaled"),
        help="measure overlap with one GPU and stand-in peers behind PCIe (default: every form)",
    )
    rigs.add_argument(
        "--kernels",
        nargs="*",
        choices=kernels.GROUPS,
        help="time casts and local GEMMs instead (default: all but tiles)",
    )
    rigs.add_argument(
        "--from",
        dest="saved",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="time nothing: print and plot these --json files together",
    )


def compares(arguments: argparse.Namespace) -> bool:
    return arguments.slow_link is None and arguments.kernels is None and not arguments.saved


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


def _prepare_trace(arguments: argparse.Namespace) -> None:
    if not arguments.trace:
        return
    check_new_file(arguments.trace)
    if len(arguments.nproc or ()) > 1 or arguments.saved:
        raise overlap.OverlapError("--trace takes one --nproc, and no --from")
    arguments.rounds = 1
    if arguments.training is not None:
        # The check that async-TP has fused anything needs the profiler for itself.
        arguments.skip = [*arguments.skip, "async-TP"]


def check_arguments(arguments: argparse.Namespace, ranks: int) -> None:
    """Of a comparison."""
    check_shape_arguments(arguments, ranks)
    if "graph" in (arguments.modes or ()) and not wants_gpu(arguments):
        raise overlap.UnsupportedError("--modes graph needs a GPU")
    if arguments.training is not None:
        _models_for(arguments, ranks)
        if arguments.plot or set(arguments.modes or ()) - {"eager"}:
            raise overlap.OverlapError("--training has only the mode eager, and no --plot")
        if left_out(arguments.skip, arguments.only) >= {*training.OURS, *training.PEERS}:
            raise overlap.OverlapError("--skip and --only leave --training nothing to time")
    _prepare_trace(arguments)
    if arguments.plot:
        plots.prepare(arguments.plot)


def _train(arguments: argparse.Namespace, world: World) -> Iterator[list[Record]]:
    models, parts = _models_for(arguments, world.size), arguments.training or training.PARTS
    runs = list(itertools.product(models, parts, arguments.scaling))
    skipped = left_out(arguments.skip, arguments.only)
    for name, *run in progress(runs, len(runs), "Timing", world.rank == 0):
        yield [training.Training(world, name, models[name], *run).run(arguments.rounds, skipped)]


def _multiply(arguments: argparse.Namespace, world: World) -> Iterator[list[Record]]:
    runs = list(itertools.product(arguments.scaling, shapes_for(arguments, world.size, [])))
    skipped = left_out(arguments.skip, arguments.only)
    for precision, shape in progress(runs, len(runs), "Timing", world.rank == 0):
        with named_range(f"{shape.operation} {shape.m}x{shape.n}x{shape.k} {precision}"):
            records = Comparison(world, shape, precision).run(
                arguments.rounds, skipped, arguments.modes
            )
        yield records


def _compare(arguments: argparse.Namespace) -> Report:
    with joined(arguments.device) as world:
        overlap.configure(timeout=60)
        check_arguments(arguments, world.size)
        kind = "comparison" if arguments.training is None else "training"
        run = reports.Run(kind, rig_of(world), world, arguments.json, arguments.plot)
        with recorded(None if world.rank else arguments.trace, world.device):
            for records in (_multiply if kind == "comparison" else _train)(arguments, world):
                run.add(records)
        report = run.finish(arguments.nproc or [])
    run.forget_partial()
    return report


def _slow_link(arguments: argparse.Namespace, device: torch.device) -> Report:
    if "ar" in arguments.op:
        raise overlap.OverlapError("the slow link runs ag and rs, not ar")
    if "host" in (modes := arguments.modes or ("eager", "graph")):
        raise overlap.OverlapError("the slow link has the modes eager and graph")
    real = MODELS["llama3-70b"].shapes(slow_link.RANKS, arguments.tokens)
    defaults = {"widened": WIDENED, "one-way": WIDENED, "scaled": real}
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
        mlps = {"widened": WIDENED, "one-way": WIDENED, "scaled": real[1::2]}
        runs = [partial(slow_link.run_mlp, device, mlps[form], form) for form in forms]
    skipped = left_out(arguments.skip, arguments.only)
    with recorded(arguments.trace, device):
        records = [
            record
            for run in progress(runs, len(runs), "Timing")
            for record in run(rounds=arguments.rounds, left_out=skipped, modes=modes)
        ]
    connections = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    rig = f"{torch.cuda.get_device_name(device)}, CUDA_DEVICE_MAX_CONNECTIONS={connections}"
    return reports.shown("slow link", f"slow link on {rig}", slow_link.RANKS, records)


def _kernels(arguments: argparse.Namespace, device: torch.device) -> Report:
    groups = kernels.groups(arguments.kernels or kernels.DEFAULT_GROUPS)
    with fused_gemm.group_of_one(), recorded(arguments.trace, device):
        records = [
            record
            for contests in progress(groups, len(groups), "Timing")
            for each in contests()
            for record in contest.run(device, each, arguments.rounds)
        ]
    return reports.shown("kernels", torch.cuda.get_device_name(device), 1, records)


def run(arguments: argparse.Namespace) -> Report:
    _prepare_trace(arguments)
    if arguments.saved:
        return {"ok": True, "merged": reports.review(arguments.saved, arguments.plot)}
    if compares(arguments):
        report = _compare(arguments)
    elif arguments.plot:
        raise overlap.OverlapError("--plot draws the comparison, not --slow-link or --kernels")
    elif (device := local_device(arguments.device)).type != "cuda":
        raise overlap.UnsupportedError("--slow-link and --kernels need a GPU")
    elif launcher() or arguments.nproc:
        raise overlap.UnsupportedError(
            "--slow-link and --kernels run in one process, on a whole GPU"
        )
    elif arguments.kernels is None:
        report = _slow_link(arguments, device)
    elif arguments.training is not None:
        raise overlap.OverlapError("--kernels has no --training form")
    else:
        report = _kernels(arguments, device)
    return {"ok": True, "versions": versions(), **report}
