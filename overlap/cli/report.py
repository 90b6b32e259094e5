"""Write one page with the versions, topology, check and comparison of this machine."""

import argparse
import base64
import html
import io
import json
import tempfile
from contextlib import redirect_stdout
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import overlap
from overlap.bench import plots
from overlap.cli import bench, check, info
from overlap.cli.common import Report, check_new_file, wants_gpu
from overlap.cli.shapes import add_shape_arguments, check_shape_arguments
from overlap.workers import joined

TITLES = {info: "Machine", check: "Check", bench: "Comparison"}
GPU_PRESETS = ["te-1536", "llama3-8b"]
STYLE = "body{font-family:sans-serif;margin:2em}pre{overflow-x:auto}img{max-width:100%}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        default=Path("overlap-report.html"),
        help="default: %(default)s",
    )
    check.add_selection_arguments(parser)
    add_shape_arguments(parser)
    parser.set_defaults(scaling=["bf16", "fp8", "mxfp8"], rounds=3)


def check_arguments(arguments: argparse.Namespace, ranks: int) -> None:
    if len(arguments.nproc or ()) > 1 or len(arguments.memory or ()) > 1:
        raise overlap.OverlapError("a report takes one --nproc and one --memory")
    check_new_file(arguments.file)
    if wants_gpu(arguments) and not arguments.shape:
        arguments.preset = arguments.preset or GPU_PRESETS
    check_shape_arguments(arguments, ranks)


def _arguments_for(command: Any, given: argparse.Namespace) -> argparse.Namespace:
    command.add_arguments(parser := argparse.ArgumentParser())
    return argparse.Namespace(**vars(parser.parse_args([])) | vars(given) | {"json": None})


def _images(comparison: Report) -> list[str]:
    if not find_spec("matplotlib"):
        return []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        plots.draw([comparison], Path(folder))
        files = sorted(Path(folder).glob("*.png"))
        encoded = {file.stem: base64.b64encode(file.read_bytes()).decode() for file in files}
    return [f'<img alt="{name}" src="data:image/png;base64,{b}">' for name, b in encoded.items()]


def page(printed: dict[str, str], reports: dict[str, Report], images: list[str]) -> str:
    unfinished = [title for title in TITLES.values() if title not in reports]
    failed = [title for title, report in reports.items() if not report["ok"]]
    verdict = f"Failed: {', '.join(failed)}." if failed else "Nothing has failed."
    verdict += f" Did not finish: {', '.join(unfinished)}." if unfinished else ""
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><style>{STYLE}</style>',
        "<title>overlap report</title><h1>overlap report</h1>",
        f"<p>{datetime.now(UTC):%Y-%m-%d %H:%M} UTC. <b>{verdict}</b></p>",
        *(f"<h2>{title}</h2><pre>{html.escape(text)}</pre>" for title, text in printed.items()),
        *images,
        "<details><summary>All results as JSON</summary>",
        f"<pre>{html.escape(json.dumps(reports), quote=False)}</pre></details></html>",
    ]
    return "\n".join(parts)


def run(arguments: argparse.Namespace) -> Report:
    printed: dict[str, str] = {}
    reports: dict[str, Report] = {}
    with joined(arguments.device) as world:
        check_arguments(arguments, world.size)
        for command, title in TITLES.items():
            with redirect_stdout(io.StringIO()) as output:
                reports[title] = command.run(_arguments_for(command, arguments))
            if world.rank == 0:
                printed[title] = output.getvalue()
                print(printed[title], end="", flush=True)
                images = _images(reports[title]) if command is bench else []
                # After each part, since a hang in the next one ends the process.
                arguments.file.write_text(page(printed, reports, images), "utf-8")
    if world.rank == 0:
        print(f"Saved in {arguments.file}")
    return {"ok": all(report["ok"] for report in reports.values()), **reports}
