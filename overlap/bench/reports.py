"""A run's report: its summary, its printed form, and its files."""

import json
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

import overlap
from overlap.bench import plots, tables, targets
from overlap.bench.contenders import Record
from overlap.bench.shapes import Shape
from overlap.workers import CPU_RIG, World

_KINDS = {
    "comparison": (tables.print_comparison, targets.of_comparison),
    "training": (tables.print_training, targets.of_training),
    "slow link": (tables.print_slow_link, targets.of_slow_link),
    "kernels": (tables.print_kernels, targets.of_kernels),
}
# Records that agree in these measure the same thing.
_IDENTITY = (*Shape._fields, "precision", "mode", "tokens", "shape", "baseline", "form")


def report_of(kind: str, rig: str, ranks: int, records: Sequence[Record]) -> Record:
    # The targets are for GPUs. On the CPU, torch's slow 16-bit GEMM would meet them for us.
    figures = [] if rig == CPU_RIG else [each.record() for each in _KINDS[kind][1](records)]
    return {"kind": kind, "rig": rig, "ranks": ranks, "records": records, "targets": figures}


def shown(kind: str, rig: str, ranks: int, records: Sequence[Record]) -> Record:
    report = report_of(kind, rig, ranks, records)
    _KINDS[kind][0](records, rig)
    tables.print_targets(report["targets"], ranks)
    return report


def save(report: Record, path: Path) -> None:
    path.write_text(json.dumps({"runs": [report]}))


def load(paths: Iterable[Path]) -> list[Record]:
    """One report for each kind, rig and rank count. A later record replaces an earlier one."""
    merged: dict[tuple[str, str, int], dict[str, Record]] = {}
    for path in paths:
        try:
            # A launch that failed left only its error.
            runs = [run for run in json.loads(path.read_text())["runs"] if "error" not in run]
            for run in (part for each in runs for part in each.get("merged", [each])):
                if run["kind"] not in _KINDS:
                    raise KeyError(run["kind"])
                known = merged.setdefault((run["kind"], run["rig"], run["ranks"]), {})
                for record in run["records"]:
                    known[repr([record.get(field) for field in _IDENTITY])] = record
        except OSError as error:
            raise overlap.OverlapError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise overlap.OverlapError(f"{path} is not from overlap bench --json") from error
    return [report_of(*key, list(known.values())) for key, known in sorted(merged.items()) if known]


def review(paths: Iterable[Path], plot_folder: Path | None) -> list[Record]:
    """Prints saved runs together, and draws them."""
    if not (loaded := load(paths)):
        raise overlap.OverlapError("these files hold no finished measurement")
    for each in loaded:
        shown(each["kind"], each["rig"], each["ranks"], each["records"])
    if plot_folder:
        plots.draw(loaded, plot_folder)
    return loaded


class Run:
    """One launch's records. Rank 0 saves them as they come, since a hang ends the process."""

    def __init__(
        self, kind: str, rig: str, world: World, json_file: Path | None, plot_folder: Path | None
    ) -> None:
        self._records: list[Record] = []
        self._facts, self._world, self._folder = (kind, rig, world.size), world, plot_folder
        self._partial = json_file and json_file.with_suffix(f".{world.size}-ranks.partial.json")
        if plot_folder and world.rank == 0:
            _plot_data(plot_folder, world.size).unlink(missing_ok=True)

    def add(self, records: Iterable[Record]) -> None:
        self._records += records
        if self._partial and self._world.rank == 0:
            save(report_of(*self._facts, self._records), self._partial)

    def finish(self, rank_counts: Sequence[int]) -> Record:
        """The plots also show the launches that come before this one in `rank_counts`."""
        if self._world.rank:
            return {}
        report, size = shown(*self._facts, self._records), self._world.size
        if folder := self._folder:
            save(report, _plot_data(folder, size))
            counts = [*takewhile(lambda count: count != size, rank_counts), size]
            files = [_plot_data(folder, count) for count in counts]
            plots.draw(load(filter(Path.exists, files)), folder)
        return report

    def forget_partial(self) -> None:
        if self._partial and self._world.rank == 0:
            self._partial.unlink(missing_ok=True)


def _plot_data(folder: Path, ranks: int) -> Path:
    return folder / f"{ranks}-ranks.json"
