"""Run the test matrix on this machine."""

import argparse
import fnmatch
import time
from collections import Counter
from collections.abc import Iterable

import overlap
from overlap.check.cases import BACKENDS, CastCase, all_cases
from overlap.check.drills import all_drills
from overlap.check.runner import AnyCase, Outcome, Runner
from overlap.check.stage import LINKED
from overlap.cli.common import Report, positive, progress, rig_of
from overlap.comm.topology import NVSHMEM, memory_kind
from overlap.workers import World, joined


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k",
        "--select",
        action="append",
        metavar="PATTERN",
        help="only cases whose name contains this, with * for anything; may be repeated",
    )
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        choices=BACKENDS,
        help="count this backend's skips as failures; may be repeated",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection_arguments(parser)
    parser.add_argument(
        "--exhaustive", action="store_true", help="add every precision in every layout and shape"
    )
    parser.add_argument(
        "--soak",
        type=positive(int),
        metavar="N",
        help="instead, verify N mixed calls with random delays and poisoned buffers",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the soak (default: 0)")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument(
        "--timeout",
        type=positive(float),
        default=20,
        metavar="SECONDS",
        help="how long a rank waits for another (default: 20)",
    )


def _summarise(outcomes: list[Outcome], title: str) -> None:
    skips = Counter(outcome.detail for outcome in outcomes if outcome.status == "skipped")
    for reason, count in skips.items():
        print(f"Skipped {count}: {reason}")
    counts = Counter(outcome.status for outcome in outcomes)
    totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    print(f"{title}: {totals}")


def check_arguments(arguments: argparse.Namespace, ranks: int) -> None:
    if arguments.soak and (arguments.select or arguments.exhaustive or arguments.list):
        raise overlap.OverlapError(
            "--soak runs no cases, so it takes no -k, --exhaustive or --list"
        )
    if arguments.soak and ranks < 2:
        raise overlap.OverlapError("--soak needs two or more ranks: pass --nproc")


def _depends_on_memory(case: AnyCase) -> bool:
    # That drill pretends that the GPU is full, which a heap with room left would not notice.
    if isinstance(case, CastCase) or "-out_of_memory-" in case.name:
        return False
    return case.backend.startswith(LINKED)


def _selected(arguments: argparse.Namespace, world: World) -> list[AnyCase]:
    on_gpu, patterns = world.device.type == "cuda", arguments.select or [""]
    cases = [*all_cases(on_gpu, world.size, arguments.exhaustive), *all_drills(on_gpu, world.size)]
    if memory_kind(world.device) == NVSHMEM:
        cases = [case for case in cases if _depends_on_memory(case)]
    return [c for c in cases if any(fnmatch.fnmatch(c.name, f"*{each}*") for each in patterns)]


def _outcomes(
    arguments: argparse.Namespace, world: World, cases: list[AnyCase]
) -> Iterable[Outcome]:
    runner, leads = Runner(world, arguments.require, arguments.timeout), world.rank == 0
    if not arguments.soak:
        return progress(runner.run(cases), len(cases), "Checking", leads)
    outcome = runner.soak(
        arguments.soak, arguments.seed, lambda steps, n: progress(steps, n, "Soaking", leads)
    )
    if leads and outcome.status == "passed":
        print(outcome.detail)
    return [outcome]


def run(arguments: argparse.Namespace) -> Report:
    with joined(arguments.device) as world:
        check_arguments(arguments, world.size)
        start, leads, rig = time.monotonic(), world.rank == 0, rig_of(world)
        cases, memory = _selected(arguments, world), memory_kind(world.device)
        if arguments.list or not cases:
            if leads:
                print("\n".join(case.name for case in cases) or "No case matches; see --list.")
            return {"ok": bool(cases), "ranks": world.size, "cases": []}
        outcomes, details = [], Counter[str]()
        for outcome in _outcomes(arguments, world, cases):
            outcomes.append(outcome)
            details[outcome.detail] += 1
            # One cause can fail a whole backend. The JSON report names every case.
            if leads and outcome.status == "failed" and details[outcome.detail] <= 3:
                print(f"FAILED {outcome.name}: {outcome.detail}", flush=True)
        if leads:
            seconds = time.monotonic() - start
            where = f"{world.size} ranks on {rig.partition(':')[0]}"
            _summarise(outcomes, f"{where}, {memory} memory, {seconds:.0f} s")
    return {
        "ok": all(outcome.status != "failed" for outcome in outcomes),
        "ranks": world.size,
        "rig": rig,
        "memory": memory,
        "cases": [outcome._asdict() for outcome in outcomes],
    }
