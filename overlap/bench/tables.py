"""Prints benchmark records."""

from collections.abc import Container, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from overlap.bench.comparison import BACKENDS, FLOORS, HOST_FLOOR
from overlap.bench.contenders import Record
from overlap.bench.peers import PEERS
from overlap.bench.targets import best_peer, best_training_peer, speed_up, took


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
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


def _present(names: Iterable[str], records: Sequence[Record]) -> list[str]:
    return [name for name in names if any(name in each["microseconds"] for each in records)]


def _stacked(names: Iterable[str]) -> list[str]:
    return [name.replace(" ", "\n") for name in names]


def _times(record: Record, names: Iterable[str], starred: Container[str] = ()) -> list[str]:
    times = record["microseconds"]
    digits = int(record["mode"] == "host")
    return [
        f"{times[name]:.{digits}f}{'*' * (name in starred)}" if name in times else "-"
        for name in names
    ]


def _print_ours(records: Sequence[Record], rig: str) -> None:
    names = _present(BACKENDS, records)

    def row(record: Record) -> list[str]:
        floor, ratio = HOST_FLOOR if record["mode"] == "host" else "gemm", speed_up(record)
        times = _times(record, [floor, *names, best_peer(record) or ""], record["emulated"])
        return [*_work(record), *times, took(record) or "-", f"{ratio:.2f}×" if ratio else "-"]

    header = [*_WORK, "gemm", *_stacked([*names, "best peer", "auto took", "auto's speed-up"])]
    title = f"{records[0]['ranks']} ranks on {rig}\nµs per call on the slowest rank"
    print_table(title, header, map(row, records))


def _print_peers(records: Sequence[Record]) -> None:
    names = _present(("collective", *PEERS), records)

    def row(record: Record) -> list[str]:
        times = record["microseconds"]
        rivals = [name for name in times if name not in (*FLOORS, HOST_FLOOR)]
        return [*_work(record), *_times(record, names), min(rivals, key=times.get, default="-")]

    print_table("The peers", [*_WORK, *_stacked(names), "fastest\nof all"], map(row, records))


def _print_traffic(records: Sequence[Record]) -> None:
    names = _present(("ring", "cublasmp"), records)
    rows = dict.fromkeys(
        (*_work(each)[:-1], *(f"{each['bytes_sent'].get(name, 0) / 1e6:.1f}" for name in names))
        for each in records
    )
    if names:
        print_table("MB sent by one rank", [*_WORK[:-1], *names], rows)


def print_comparison(records: Sequence[Record], rig: str) -> None:
    _print_ours(records, rig)
    _print_peers(records)
    if any(record["precision"] != "bf16" for record in records):
        _print_traffic(records)
    if any(record["mode"] == "host" for record in records):
        print('"host" is the time to enqueue a call, and its "gemm" is torch.mm.')
    if any(record["emulated"] for record in records):
        print("* emulated: this hardware lacks the format.")
    _print_skips(records)


def _print_skips(records: Sequence[Record]) -> None:
    names: dict[str, list[str]] = {}
    for name, reason in dict.fromkeys(pair for r in records for pair in r["skipped"].items()):
        names.setdefault(reason, []).append(name)
    for reason, alike in names.items():
        print(f"Skipped {', '.join(alike)}: {reason}.")


def print_training(records: Sequence[Record], rig: str) -> None:
    def rows(record: Record) -> Iterable[list[str]]:
        best, _ = best_training_peer(records, record) or (None, None)
        for name, time in record["microseconds"].items():
            memory = [
                "-" if n is None else f"{n / 1e6:.1f}" for n in record["bytes"][name].values()
            ]
            work = [record["label"], str(record["tokens"]), record["precision"], name]
            yield [*work, f"{time:.0f}", f"{best / time:.2f}×" if best else "-", *memory]

    header = ("work", "tokens", "precision", "layers", "µs", "speed-up", "MB saved", "MB peak")
    title = f"{records[0]['ranks']} ranks on {rig}\nForward plus backward on the slowest rank"
    print_table(title, header, (row for record in records for row in rows(record)))
    print("The speed-up is over the fastest peer, which runs in BF16 if ours is scaled.")
    print("Memory is one rank's, without its weights.")
    _print_skips(records)


def print_slow_link(records: Sequence[Record], rig: str) -> None:
    def rows(record: Record) -> Iterable[list[str]]:
        for name, hidden in record["hidden"].items():
            yield [
                *_work(record),
                record["form"],
                f"{record['bytes_sent'] / 1e6:.1f}",
                f"auto: {took(record)}" if name == "auto" else name,
                *_times(record, ["gemm", "transfer", name], [name] * record["emulated"]),
                f"{hidden:.0%}",
                f"{record['over_floor'][name]:.2f}×",
            ]

    header = [*_WORK, "form", "MB sent", "backend", "gemm", "transfer", "both", "hidden"]
    title = f"{records[0]['ranks']} ranks, {rig}\nµs per call"
    print_table(
        title, [*header, "over the\nlonger"], (row for each in records for row in rows(each))
    )
    if any(record["emulated"] for record in records):
        print("* emulated: this hardware lacks the format.")
    _print_skips(records)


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
    print_table(f"One whole {rig}\nµs per call", header, map(row, records))
    tiled = [record for record in records if record["tiles"]]
    if tiles := list(dict.fromkeys(tile for record in tiled for tile in record["tiles"])):
        columns = ("work", "shape", "cuBLAS", "auto", *tiles)
        print_table(
            "The fused GEMM with each tile", columns, (_tile_row(each, tiles) for each in tiled)
        )


def _tile_row(record: Record, tiles: Sequence[str]) -> list[str]:
    times = [
        *map(record["microseconds"].get, ("baseline", "ours")),
        *map(record["tiles"].get, tiles),
    ]
    cells = ["-" if time is None else f"{time:.1f}" for time in times]
    return [record["label"], "×".join(map(str, record["shape"])), *cells]


def print_targets(figures: Sequence[Record], ranks: int) -> None:
    def row(figure: Record) -> list[str]:
        number = ("{:.1%}" if figure["unit"] == "%" else "{:.3f}×").format
        bounds = [("≥ ", figure["at_least"]), ("≤ ", figure["at_most"])]
        return [
            *(str(figure[field]) for field in ("name", "precision", "mode", "shapes")),
            number(figure["measured"]),
            "".join(sign + number(bound) for sign, bound in bounds if bound is not None),
            {True: "met", False: "missed", None: ""}[figure["met"]],
            figure["note"],
        ]

    if figures:
        header = ("figure", "precision", "mode", "shapes", "measured", "target", "", "")
        print_table(
            f"Targets, with {ranks} {'rank' if ranks == 1 else 'ranks'}", header, map(row, figures)
        )
