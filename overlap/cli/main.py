"""Parses the command line, and starts workers unless a launcher already has."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch._C._distributed_c10d import _SymmetricMemory

import overlap
from overlap.cli import bench, check, info, report, tune
from overlap.cli.common import Report, check_new_file, positive, wants_gpu
from overlap.launchers import launcher

COMMANDS = {"info": info, "check": check, "bench": bench, "tune": tune, "report": report}
# Set for workers that this command starts: where rank 0 leaves its report.
_REPORT_FILE = "OVERLAP_WORKER_REPORT"


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="overlap", description=overlap.__doc__)
    root.add_argument("--version", action="version", version=overlap.__version__)
    commands = root.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument(
            "--nproc",
            type=positive(int),
            nargs="+",
            metavar="N",
            help="start N workers, for each N in turn (default: one per GPU, or two on the CPU)",
        )
        command.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if present")
        command.add_argument(
            "--memory",
            nargs="+",
            choices=("cuda", "nvshmem"),
            help="run on each kind of symmetric memory in turn (default: as torch is set)",
        )
        command.add_argument("--json", type=Path, metavar="FILE", help="also write results here")
        module.add_arguments(command)
    return root


def _launch(ranks: int, memory: str | None, argv: Sequence[str]) -> Report:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    chosen = [f"--memory={memory}"] if memory else []  # The last one counts.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        environment = {"OMP_NUM_THREADS": "1", **os.environ, _REPORT_FILE: str(path)}
        # torchrun would take our options for abbreviations of its own.
        done = subprocess.run([*torchrun, "-m", "--", "overlap", *argv, *chosen], env=environment)
        if done.returncode:
            return {"ok": False, "ranks": ranks, "error": f"torchrun exited with {done.returncode}"}
        found: Report = json.loads(path.read_text())
        return found


def _default_ranks(arguments: argparse.Namespace) -> int:
    return torch.cuda.device_count() if wants_gpu(arguments) else 2


def _or_exit[Value](arguments: argparse.Namespace, work: Callable[[], Value]) -> Value:
    try:
        return work()
    except overlap.OverlapError as error:
        sys.exit(f"overlap {arguments.command}: {error}")


def _check_common_arguments(arguments: argparse.Namespace) -> None:
    if arguments.json:
        check_new_file(arguments.json)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise overlap.OverlapError("--device cuda: torch sees no GPU")
    if arguments.memory and not wants_gpu(arguments):
        raise overlap.OverlapError("--memory: that is GPU memory, and this run is on the CPU")
    if launcher() and len(arguments.memory or ()) > 1:
        raise overlap.OverlapError(f"under {launcher()}, --memory takes one kind")


def _run_here(arguments: argparse.Namespace) -> Report:
    for memory in arguments.memory or ():
        try:
            _SymmetricMemory.set_backend(memory.upper())
        except RuntimeError as error:
            raise overlap.LibraryError(
                f"this torch cannot use --memory {memory}: {error}"
            ) from error
    found: Report = COMMANDS[arguments.command].run(arguments)
    return found


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = parser().parse_args(argv)
    module = COMMANDS[arguments.command]
    _or_exit(arguments, partial(_check_common_arguments, arguments))
    if not launcher() and (module is not bench or bench.compares(arguments)):
        counts = arguments.nproc or [_default_ranks(arguments)]
        for ranks in counts if module is not info else ():
            # Here a mistake is one line. In a worker it would be buried in torchrun's report.
            _or_exit(arguments, partial(module.check_arguments, arguments, ranks))
        reports = [_launch(n, kind, argv) for kind in arguments.memory or [None] for n in counts]
    else:
        reports = [_or_exit(arguments, partial(_run_here, arguments))]
        if os.environ.get("RANK", "0") != "0":
            return 0
        if path := os.environ.get(_REPORT_FILE):
            Path(path).write_text(json.dumps(reports[0]))
            return 0
    if arguments.json:
        arguments.json.write_text(json.dumps({"runs": reports}, indent=1) + "\n")
    return 0 if all(each["ok"] for each in reports) else 1
