"""The one timer: the slowest rank's median over interleaved rounds, in microseconds."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from overlap.tracing import named_range
from overlap.workers import World, captured, unwatch, watch

Work = Callable[[], object]
CALLS_PER_ROUND = 8
PATIENCE = {"cuda": 30, "cpu": 3600}  # Seconds.


def _repeated(work: Work, count: int) -> Work:
    def calls() -> None:
        for _ in range(count):
            work()

    return calls


def _host_seconds(work: Work, device: torch.device) -> float:
    """A round is too short to fill the launch queue, so the host never waits for a GPU in it."""
    with torch.no_grad():
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return seconds


def _seconds(work: Work, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def measure(
    world: World,
    contenders: Mapping[str, Work],
    rounds: int,
    graph: bool = False,
    *,
    host: bool = False,
    calls: int = CALLS_PER_ROUND,
) -> dict[str, float]:
    """Each contender has run once before. With `host`, only the time to enqueue counts."""
    seconds_of = _host_seconds if host else _seconds
    batches = {name: _repeated(work, calls) for name, work in contenders.items()}
    if graph:
        batches = {name: captured(batch)[0].replay for name, batch in batches.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names, mode = list(contenders), "host" if host else "graph" if graph else "eager"
    for turn in range(rounds + 1):
        # The order rotates, since a GPU's clock depends on what it has just done.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            watch(PATIENCE[world.device.type], f"timing {name}, {mode}")
            world.barrier()
            contenders[name]()  # Lines the ranks up on the device, and is not timed.
            with named_range(f"{name}, {mode}"):
                samples[name].append(seconds_of(batches[name], world.device))
    medians = {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}
    ranks = world.gather(medians)
    unwatch()
    return {name: max(rank[name] for rank in ranks) / calls * 1e6 for name in names}
