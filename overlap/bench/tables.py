"""Prints benchmark records."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from overlap.bench.comparison import BARE, FLOORS
from overlap.bench.training import PEERS

Record = dict[str, Any]


def _print(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    for column in table.columns[1:]:
        column.justify = "right"
    # A wrapped or shortened number is worse than a long line.
    console = Console(width=400, markup=False, highlight=False)
    console.print(title)
    console.print(table)


def _work(record: Record) -> list[str]:
    shape = "×".join(str(record[size]) for size in "mnk")
    return [
        f"{record['operation'].upper()} {record['label']}",
        shape,
        record["precision"],
        record["mode"],
    ]


_WORK = ("work", "M×N×K", "precision", "mode")


def print_comparison(records: Sequence[Record], rig: str) -> None:
    names = list(dict.fromkeys(name for record in records for name in record["microseconds"]))
    sends = [name for name in ("ring", "cublasmp") if name in names]
    if not any(record["precision"] != "bf16" for record in records):
        sends = []

    def row(record: Record) -> list[str]:
        times = record["microseconds"]
        rivals = {name: time for name, time in times.items() if name not in (*FLOORS, BARE)}
        winner = min(rivals, key=rivals.__getitem__)
        cells = [
            f"{times[name]:.0f}{'*' * (name in record['emulated'])}" if name in times else "-"
            for name in names
        ]
        sent = [f"{record['bytes_sent'].get(name, 0) / 1e6:.1f}" for name in sends]
        speed_up = times.get("plain", times["torch"]) / rivals[winner]
        return [*_work(record), *cells, *sent, winner, f"{speed_up:.2f}×"]

    header = [*_WORK, *names, *(f"MB sent, {name}" for name in sends), "winner", "speed-up"]
    title = f"{records[0]['ranks']} ranks on {rig}\nµs per call on the slowest rank"
    _print(title, header, map(row, records))
    print('The speed-up is over "plain" (a collective and torch.mm), or else over "torch".')
    if any(record["emulated"] for record in records):
        print("* emulated: this hardware lacks the format.")
    _print_skips(records)


def _print_skips(records: Sequence[Record]) -> None:
    for name, reason in dict.fromkeys(pair for r in records for pair in r["skipped"].items()):
        print(f"Skipped {name}: {reason}.")


def print_training(records: Sequence[Record], rig: str) -> None:
    def rows(record: Record) -> Iterable[list[str]]:
        alike = [each["microseconds"] for each in records if each["label"] == record["label"]]
        best = min((times[p] for times in alike for p in PEERS if p in times), default=None)
        for name, time in record["microseconds"].items():
            memory = [
                "-" if n is None else f"{n / 1e6:.1f}" for n in record["bytes"][name].values()
            ]
            work = [record["label"], str(record["tokens"]), record["precision"], name]
            yield [*work, f"{time:.0f}", f"{best / time:.2f}×" if best else "-", *memory]

    header = ("work", "tokens", "precision", "layers", "µs", "speed-up", "MB saved", "MB peak")
    title = f"{records[0]['ranks']} ranks on {rig}\nForward plus backward on the slowest rank"
    _print(title, header, (row for record in records for row in rows(record)))
    print("The speed-up is over the fastest peer. Memory is one rank's, without its weights.")
    _print_skips(records)


def print_slow_link(records: Sequence[Record], rig: str) -> None:
    def row(record: Record) -> list[str]:
        times = record["microseconds"]
        return [
            *_work(record),
            record["form"],
            "emulated" if record["emulated"] else "native",
            f"{record['bytes_sent'] / 1e6:.1f}",
            *(f"{time:.0f}" for time in times.values()),
            f"{times['ring'] - max(times['gemm'], times['transfer']):.0f}",
            f"{record['hidden']:.0%}",
        ]

    names = records[0]["microseconds"]
    header = [*_WORK, "form", "kernel", "MB sent", *names, "exposed", "hidden"]
    _print(
        f"Slow link, {records[0]['ranks']} ranks, on {rig}\nµs per call", header, map(row, records)
    )


def print_kernels(records: Sequence[Record], rig: str) -> None:
    def row(record: Record) -> list[str]:
        ours, theirs = record["microseconds"].values()
        start = [record["label"], "×".join(map(str, record["shape"])), record["mode"]]
        start += [f"{ours:.1f}", record["baseline"]]
        if theirs is None:
            return [*start, f"skipped: {record['skipped']}"]
        target = record["target"]
        goal = [f"{target:g}×", "met" if theirs / ours >= target else "missed"] if target else []
        return [*start, f"{theirs:.1f}", f"{theirs / ours:.2f}×", *goal]

    header = ("work", "shape", "mode", "ours", "baseline", "its time", "speed-up", "target", "")
    _print(f"One whole {rig}\nµs per call", header, map(row, records))
