"""Draws comparisons: the speed-up over the best peer, and the time above the GEMM alone."""

import textwrap
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import overlap
from overlap.bench.contenders import Record
from overlap.bench.targets import best_peer, grouped, shape_of, speed_up, took

# What "auto" took is told by the marker, and the rank count by the colour.
MARKERS = {"fused kernel": "o", "fused copies": "s", "ring": "^", "cublasmp": "D", "torch": "v"}
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
Series = tuple[int, str]  # A rank count and its rig.
Painter = Callable[[Any, Record, float, str], None]


def prepare(folder: Path) -> None:
    if find_spec("matplotlib") is None:
        raise overlap.UnsupportedError("--plot needs matplotlib: install it, or the extra [plot]")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise overlap.OverlapError(f"--plot {folder}: {error.strerror}") from error


def _row_name(record: Record) -> str:
    """A preset's projection keeps its row at every rank count, though its shape changes."""
    return f"{record['label'] or shape_of(record)}, {record['operation'].upper()}" + (
        f", {record['m']} tokens" if record["label"] else ""
    )


def _mark_auto(axes: Any, record: Record, x: float, y: float, colour: str) -> None:
    axes.plot(x, y, MARKERS.get(took(record), "X"), color=colour, markersize=5)


def _paint_speed_up(axes: Any, record: Record, y: float, colour: str) -> None:
    ratio = speed_up(record)
    assert ratio is not None
    axes.hlines(y, 1, ratio, colour, linewidth=1, alpha=0.5)
    _mark_auto(axes, record, ratio, y, colour)


def _paint_above_floor(axes: Any, record: Record, y: float, colour: str) -> None:
    times = record["microseconds"]
    ours, theirs = (100 * (times[name] / times["gemm"] - 1) for name in ("auto", best_peer(record)))
    axes.hlines(y, ours, theirs, colour, linewidth=1, alpha=0.5)
    axes.plot(theirs, y, "|", color=colour, markersize=7, markeredgewidth=2)
    _mark_auto(axes, record, ours, y, colour)


def _figure(
    records: Sequence[Record], title: str, paint: Painter, keys: dict[str, str]
) -> tuple[Any, list[Any]]:
    """A panel for each precision and mode, with a row for each shape."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = list(dict.fromkeys(map(_row_name, records)))
    series: list[Series] = sorted({record["series"] for record in records})
    colours = {each: COLOURS[index % len(COLOURS)] for index, each in enumerate(series)}
    panels = grouped(records, "precision", "mode")
    width, height = max(8, 3 + 2.6 * len(panels)), 2.4 + len(rows) * (0.14 + 0.09 * len(series))
    figure = Figure((width, height), layout="constrained")
    (panel_axes,) = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
    for axes, (key, alike) in zip(panel_axes, panels.items(), strict=True):
        axes.set_title(", ".join(key), fontsize=10)
        axes.grid(axis="x", alpha=0.3)
        for row in range(0, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
        for record in alike:
            offset = (series.index(record["series"]) + 1) / (len(series) + 1) - 0.5
            paint(axes, record, rows.index(_row_name(record)) + offset, colours[record["series"]])
    panel_axes[0].set_yticks(range(len(rows)), rows, fontsize=9)
    panel_axes[0].set_ylim(len(rows) - 0.5, -0.5)

    rigs = list(dict.fromkeys(rig for _, rig in series))
    figure.suptitle(f"{title}\n" + textwrap.fill(f"On {'; '.join(rigs)}", int(11 * width)))
    handles = [
        Line2D([], [], color=colour, label=f"{ranks} ranks" + f" on {rig}" * (len(rigs) > 1))
        for (ranks, rig), colour in colours.items()
    ]
    taken = {f"auto: {name}": MARKERS.get(name, "X") for name in sorted(set(map(took, records)))}
    handles += [
        Line2D([], [], color="0.3", linestyle="", marker=marker, markeredgewidth=2, label=label)
        for label, marker in (taken | keys).items()
    ]
    columns = 2 if len(rigs) > 1 else int(width / 1.7)
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
    return figure, list(panel_axes)


def draw(reports: Sequence[Record], folder: Path) -> None:
    prepare(folder)
    from matplotlib.ticker import LogLocator, NullLocator

    records = [
        {**record, "series": (report["ranks"], report["rig"])}
        for report in reports
        if report["kind"] == "comparison"
        for record in report["records"]
        if record["mode"] != "host" and speed_up(record)
    ]
    if not records:
        print('Nothing to plot: that needs "auto" and a peer, timed eagerly or in a graph.')
        return
    title = 'Speed-up of backend="auto" over the best peer'
    figure, panels = _figure(records, title, _paint_speed_up, {})
    for axes in panels:
        axes.axvline(1, color="0.2", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(LogLocator(2, (1, 1.5)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}×")
    figure.savefig(folder / "speed-up.png", dpi=130)

    title = "Time above the GEMM alone, as a share of it"
    figure, panels = _figure(records, title, _paint_above_floor, {"best peer": "|"})
    for axes in panels:
        axes.axvline(0, color="0.2", linewidth=1)
        axes.set_xscale("symlog", linthresh=10, linscale=0.7)
        axes.autoscale(axis="x")  # The margins were made for a linear axis.
        axes.xaxis.set_major_formatter("{x:g}%")
    figure.savefig(folder / "above-floor.png", dpi=130)
    print(f"Drew speed-up.png and above-floor.png in {folder}.")
