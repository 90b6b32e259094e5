"""Parses the command line, and starts workers unless torchrun already has."""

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

import overlap
from overlap.cli import bench, check, info, tune
from overlap.cli.common import Report, positive

COMMANDS = {"info": info, "check": check, "bench": bench, "tune": tune}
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
        command.add_argument("--json", type=Path, metavar="FILE", help="also write results here")
        module.add_arguments(command)
    return root


def _launch(ranks: int, argv: Sequence[str]) -> Report:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        environment = {"OMP_NUM_THREADS": "1", **os.environ, _REPORT_FILE: str(path)}
        # torchrun would take our options for abbreviations of its own.
        done = subprocess.run([*torchrun, "-m", "--", "overlap", *argv], env=environment)
        if done.returncode:
            return {"ok": False, "ranks": ranks, "error": f"torchrun exited with {done.returncode}"}
        report: Report = json.loads(path.read_text())
        return report


def _default_ranks(arguments: argparse.Namespace) -> int:
    on_gpu = arguments.device != "cpu" and torch.cuda.is_available()
    return torch.cuda.device_count() if on_gpu else 2


def _or_exit[Value](arguments: argparse.Namespace, work: Callable[[], Value]) -> Value:
    try:
        return work()
    except overlap.OverlapError as error:
        sys.exit(f"overlap {arguments.command}: {error}")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    root = parser()
    arguments = root.parse_args(argv)
    module = COMMANDS[arguments.command]
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        root.error(f"--json {arguments.json}: name a file in a folder that exists")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        root.error("--device cuda: torch sees no GPU")
    if "RANK" not in os.environ and (arguments.command != "bench" or bench.compares(arguments)):
        counts = arguments.nproc or [_default_ranks(arguments)]
        for ranks in counts if module is not info else ():
            # Here a mistake is one line. In a worker it would be buried in torchrun's report.
            _or_exit(arguments, partial(module.check_arguments, arguments, ranks))
        reports = [_launch(ranks, argv) for ranks in counts]
    else:
        reports = [_or_exit(arguments, partial(module.run, arguments))]
        if os.environ.get("RANK", "0") != "0":
            return 0
        if path := os.environ.get(_REPORT_FILE):
            Path(path).write_text(json.dumps(reports[0]))
            return 0
    if arguments.json:
        arguments.json.write_text(json.dumps({"runs": reports}, indent=1) + "\n")
    return 0 if all(report["ok"] for report in reports) else 1
