"""Summarises a run's records, each figure beside its target."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

from overlap.bench import training
from overlap.bench.comparison import HOST_FLOOR
from overlap.bench.contenders import Record
from overlap.bench.fused_gemm import LEAST_BF16_RATIO
from overlap.bench.peers import PEERS
from overlap.bench.shapes import Shape


class Figure(NamedTuple):
    name: str
    precision: str
    mode: str
    shapes: int
    measured: float
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    unit: str = "×"

    def record(self) -> Record:
        met = None
        if self.at_least is not None:
            met = self.measured >= self.at_least
        elif self.at_most is not None:
            met = self.measured <= self.at_most
        return {**self._asdict(), "met": met}


def shape_of(record: Record) -> Shape:
    return Shape(*(record[field] for field in Shape._fields))


def best_peer(record: Record) -> str | None:
    times = record["microseconds"]
    return min((name for name in PEERS if name in times), key=times.get, default=None)


def speed_up(record: Record) -> float | None:
    """Of "auto" over the best peer."""
    times, peer = record["microseconds"], best_peer(record)
    return times[peer] / times["auto"] if peer and "auto" in times else None


def took(record: Record) -> str:
    """The backend and transport behind "auto"."""
    return " ".join(filter(None, (record["auto"] or {}).values()))


def grouped(records: Sequence[Record], *fields: str) -> dict[tuple[str, ...], list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[field] for field in fields), []).append(record)
    return groups


def _ratio(record: Record, name: str, other: str | None) -> float:
    return float(record["microseconds"][name] / record["microseconds"][other])


def _where(record: Record) -> str:
    return f"{record['operation'].upper()} {shape_of(record)}"


def _above_gemm(records: Sequence[Record], name_in: Callable[[Record], str | None]) -> list[float]:
    """The share for the summed times, where long calls rule, and the mean of the shapes' shares."""
    pairs = [(r["microseconds"][name_in(r)], r["microseconds"]["gemm"]) for r in records]
    total, floor = map(sum, zip(*pairs, strict=True))
    return [total / floor - 1, fmean(time / gemm - 1 for time, gemm in pairs)]


def _against_peers(records: Sequence[Record], precision: str, mode: str) -> Iterator[Figure]:
    small = [record for record in records if shape_of(record).is_small]
    if small and mode == "eager":
        mean = geometric_mean(1 / _ratio(record, "auto", best_peer(record)) for record in small)
        yield Figure("small: speed-up, geometric mean", precision, mode, len(small), mean, 2)
    if llama := [record for record in records if record["label"].startswith("llama")]:
        ours, theirs = _above_gemm(llama, lambda _: "auto"), _above_gemm(llama, best_peer)
        for way, share, peer in zip(("times summed", "mean share"), ours, theirs, strict=True):
            name, note = f"Llama: above the GEMM, {way}", f"best peer {peer:.1%}"
            yield Figure(name, precision, mode, len(llama), share, None, peer / 2, note, "%")
    worst = max(records, key=lambda record: _ratio(record, "auto", best_peer(record)))
    ratio, note = _ratio(worst, "auto", best_peer(worst)), f"{_where(worst)}, {best_peer(worst)}"
    yield Figure(
        "worst time over the best peer's", precision, mode, len(records), ratio, None, 1.03, note
    )


def of_comparison(records: Sequence[Record]) -> Iterator[Figure]:
    covered = [r for r in records if "auto" in r["microseconds"] and r["operation"] != "ar"]
    for (precision, mode), alike in grouped(covered, "precision", "mode").items():
        if mode != "host":
            if contested := [record for record in alike if best_peer(record)]:
                yield from _against_peers(contested, precision, mode)
        elif small := [record for record in alike if shape_of(record).is_small]:
            ratios = [_ratio(record, "auto", HOST_FLOOR) for record in small]
            name, note = (
                "small: worst time over torch.mm's",
                f"geometric mean {geometric_mean(ratios):.2f}×",
            )
            yield Figure(name, precision, mode, len(small), max(ratios), None, 1.5, note)


def best_training_peer(records: Sequence[Record], like: Record) -> tuple[float, str] | None:
    """In the record's own precision, or else in BF16, since no peer has scaling."""
    for precision in (like["precision"], "bf16"):
        times = [
            (time, name)
            for each in records
            if (each["label"], each["precision"]) == (like["label"], precision)
            for name, time in each["microseconds"].items()
            if name in training.PEERS
        ]
        if times:
            return min(times)
    return None


def of_training(records: Sequence[Record]) -> Iterator[Figure]:
    for record in records:
        if (best := best_training_peer(records, record)) is None:
            continue
        label, precision = record["label"], record["precision"]
        fp8_mlp = precision.startswith("fp8") and label.endswith("mlp")
        target = 1 if precision == "bf16" else 1.4 if fp8_mlp else None
        for name, time in record["microseconds"].items():
            if name in training.OURS:
                bound = None if name in training.NAMED_BACKENDS else target
                title, note = f"{label}: {name}", f"speed-up over {best[1]}"
                yield Figure(title, precision, "eager", 1, best[0] / time, bound, note=note)


def _hidden_target(name: str, operation: str) -> float | None:
    if name == "ring" or operation == "mlp":
        return 0.85
    return {"ag": 0.95, "rs": 0.9}[operation] if name == "auto" else None


def of_slow_link(records: Sequence[Record]) -> Iterator[Figure]:
    for (form, precision, mode), alike in grouped(records, "form", "precision", "mode").items():
        for name in dict.fromkeys(name for record in alike for name in record["hidden"]):
            timed = [record for record in alike if name in record["hidden"]]
            if form == "scaled":
                mean = geometric_mean(record["over_floor"][name] for record in timed)
                title = f"scaled: {name} over max(GEMM, transfer)"
                note = "geometric mean" + f", {len(alike) - len(timed)} skipped" * (timed != alike)
                bound = 1.15 if name == "auto" else None
                yield Figure(title, precision, mode, len(timed), mean, None, bound, note)
                continue
            for record in timed:
                bound, share = _hidden_target(name, record["operation"]), record["hidden"][name]
                title = f"{form} {_where(record)}: {name} hides"
                note = took(record) if name == "auto" else ""
                yield Figure(title, precision, mode, 1, share, bound, None, note, "%")


def of_kernels(records: Sequence[Record]) -> Iterator[Figure]:
    fused = [record for record in records if record["precision"]]
    for (precision, mode), alike in grouped(fused, "precision", "mode").items():
        ratios, plain = (
            [_ratio(record, "baseline", "ours") for record in alike],
            precision == "bf16",
        )
        for name, value, bound in (
            ("geometric mean", geometric_mean(ratios), 0.97 if plain else 0.93),
            ("worst", min(ratios), LEAST_BF16_RATIO if plain else None),
        ):
            yield Figure(
                f"fused GEMM against cuBLAS, {name}", precision, mode, len(alike), value, bound
            )
