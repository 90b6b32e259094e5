"""Find the fastest backend for your shapes on this machine, and save it for "auto" to follow."""

import argparse
import itertools
import os
import shlex
from pathlib import Path
from typing import NamedTuple

import overlap
from overlap.backends.tuning.file import VARIABLE, kind_and_rows, merge, profile_path, read
from overlap.backends.tuning.machine import Machine, rig_of_team, versions_that_matter
from overlap.backends.tuning.profile import ignore_profile
from overlap.bench import tables
from overlap.bench.comparison import trial_for
from overlap.bench.shapes import Shape
from overlap.bench.timer import PATIENCE, Work, measure
from overlap.check.cases import Case
from overlap.check.precisions import PRECISIONS
from overlap.check.trial import FUNCTIONS, Trial
from overlap.check.verdict import Mismatch
from overlap.cli.common import Report, progress, rig_of
from overlap.cli.info import versions
from overlap.cli.shapes import add_shape_arguments, check_shape_arguments, shapes_for
from overlap.collective import Collective
from overlap.comm.team import team_of
from overlap.comm.topology import places
from overlap.options import (
    CUBLASMP_ALGORITHMS,
    TILES,
    TRANSPORTS,
    CublasMp,
    Fused,
    Options,
    Ring,
    Torch,
    to_text,
)
from overlap.problem import Problem
from overlap.request import Operands, Request
from overlap.workers import World, joined, watch

_OPTIONS: list[Options] = [
    *(Fused(transport, tile) for transport in TRANSPORTS for tile in TILES),
    *(Ring(streams) for streams in (1, 2)),
    *(CublasMp(algorithm) for algorithm in CUBLASMP_ALGORITHMS),
    *(Torch(chunks) for chunks in (1, 2, 4)),
]
CANDIDATES = {to_text(options): options for options in _OPTIONS}
_MIRRORS = {"ag": "rs", "rs": "ag"}


class Job(NamedTuple):
    shape: Shape
    precision: str
    backward: bool = False

    def trial(self, world: World) -> Trial:
        if not self.backward:
            return trial_for(self.shape, self.precision, None, world, quantise_a=False)
        # A gradient meets the weight turned around, or a quantised copy that runs along k.
        forward = PRECISIONS[self.precision].beforehand(a=False)
        formats = forward._replace(scaling=forward.scaling and forward.scaling.for_gradients())
        case = Case(self.shape.operation, "bench", layout="nt" if forward.scaling else "nn")
        sizes = self.shape.sizes(world.size)
        return Trial(case, None, world.rank, world.size, world.device, sizes, formats)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    parser.add_argument(
        "--profile",
        type=lambda text: Path(os.path.expanduser(text)),
        metavar="FILE",
        help=f"the file to add to (default: ${VARIABLE}, or one in your configuration folder)",
    )


def jobs_for(arguments: argparse.Namespace, ranks: int) -> list[Job]:
    """The shapes that were asked for, then the products in the presets' backward passes."""
    pairs = itertools.product(arguments.scaling, shapes_for(arguments, ranks, []))
    jobs = [Job(shape, precision) for precision, shape in dict.fromkeys(pairs)]
    for (label, operation, m, n, k), precision, _ in list(jobs):
        formats = PRECISIONS[precision]
        if label and operation in _MIRRORS and not (formats.a.scaling or formats.b.scaling):
            mirror = Shape(f"{label}, backward", _MIRRORS[operation], m, k, n)
            jobs.append(Job(mirror, precision, backward=True))
    return jobs


def check_arguments(arguments: argparse.Namespace, ranks: int) -> None:
    """It also fills in the default preset and profile."""
    if ranks < 2:
        raise overlap.OverlapError("one rank has no backend to choose: pass --nproc 2 or more")
    check_shape_arguments(arguments, ranks)
    path = arguments.profile = arguments.profile or profile_path()
    if path is None:
        raise overlap.OverlapError(f"{VARIABLE} is empty: name a file with --profile")
    try:
        read(path)
    except overlap.OverlapError as error:
        remedy = "It is left as it is: move it away, or name another file with --profile"
        raise overlap.OverlapError(f"{error}. {remedy}") from error
    folder = next(each for each in path.resolve().parents if each.exists())
    if not os.access(folder, os.W_OK):
        raise overlap.OverlapError(f"cannot write to {folder}: name another file with --profile")
    if arguments.json and arguments.json.resolve() == path.resolve():
        raise overlap.OverlapError(f"--json {arguments.json} would overwrite the profile")


def _problem_of(trial: Trial) -> Problem:
    request = Request(FUNCTIONS[trial.case.operation].__name__, scaling=trial.precision.scaling)
    return Collective(request, Operands(trial.a, trial.weights, trial.biases)).problem


def _race(world: World, job: Job, trial: Trial, rounds: int) -> tables.Record:
    """Times "auto" and each candidate that runs here, once its result has proved right."""
    contenders: dict[str, Work] = {}
    skipped = {}
    for name in ("auto", *CANDIDATES):
        watch(PATIENCE[world.device.type], f"{name} on {job.shape}")
        backend: str | Options = CANDIDATES.get(name, name)
        try:
            kernel, work = trial.explain(backend).kernel, trial.caller(backend)
            trial.verify(work(), kernel)
        except overlap.UnsupportedError as reason:
            if name == "auto":
                raise
            skipped[name] = str(reason)
        except Mismatch as error:
            raise overlap.OverlapError(f"{name} is wrong on {job.shape}: {error}") from error
        else:
            contenders[name] = work
    times = measure(world, contenders, rounds)
    overlap.synchronize()
    winner = min((name for name in times if name != "auto"), key=times.__getitem__)
    return {
        **job.shape._asdict(),
        "precision": job.precision,
        "untuned": trial.explain("auto").backend,
        "winner": winner,
        "gain": times["auto"] / times[winner],
        "microseconds": times,
        "skipped": skipped,
    }


def _print_winners(records: list[tables.Record], title: str, path: Path) -> None:
    def row(record: tables.Record) -> list[str]:
        times, winner = record["microseconds"], record["winner"]
        work = [f"{record['operation'].upper()} {record['label']}"]
        work += ["×".join(str(record[size]) for size in "mnk"), record["precision"]]
        untuned = [record["untuned"], f"{times['auto']:.0f}"]
        return [*work, *untuned, winner, f"{times[winner]:.0f}", f"{record['gain']:.2f}×"]

    header = ("work", "M×N×K", "precision", "untuned auto", "µs", "winner", "µs", "gain")
    tables.print_table(title, header, map(row, records))
    reasons = [reason for record in records for reason in record["skipped"].values()]
    for reason in dict.fromkeys(reasons):
        print(f"Skipped: {reason}.")
    print(f"Saved in {path}")
    if (followed := profile_path()) is None or followed.resolve() != path.resolve():
        print(f'For "auto" to follow it: export {VARIABLE}={shlex.quote(str(path.absolute()))}')


def run(arguments: argparse.Namespace) -> Report:
    with joined(arguments.device) as world:
        check_arguments(arguments, world.size)
        overlap.configure(timeout=60)
        team, device, path = team_of(None), world.device, arguments.profile
        ignore_profile(team, device)
        rig = rig_of(world)
        machine = Machine(rig_of_team(team, device), versions_that_matter(device))
        hosts = [place.host for place in places(team, device)]
        jobs, records = jobs_for(arguments, world.size), []
        # Forward products come first, and keep an entry that a mirrored one shares with them.
        done = set()
        for job in progress(jobs, len(jobs), "Tuning", world.rank == 0):
            trial = job.trial(world)
            kind, rows = kind_and_rows(_problem_of(trial), world.size)
            if (kind, rows) in done:
                continue
            done.add((kind, rows))
            records.append(record := _race(world, job, trial, arguments.rounds))
            # After each shape, so that an interrupted run keeps what it has found.
            if hosts.index(hosts[world.rank]) == world.rank:
                merge(path, machine, {kind: {rows: CANDIDATES[record["winner"]]}})
        if world.rank == 0:
            _print_winners(records, f"{world.size} ranks on {rig}", path)
    facts = {"rig": rig, "ranks": world.size, "profile": str(path)}
    return {"ok": True, "versions": versions(), **facts, "records": records}
