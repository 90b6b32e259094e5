"""Which contenders take part in a benchmark, and why the others do not."""

import math
from collections.abc import Callable
from typing import Any

import torch

import overlap
from overlap.bench.timer import Work
from overlap.check.trial import Trial
from overlap.check.verdict import Mismatch
from overlap.options import Options
from overlap.workers import World

Record = dict[str, Any]
LEFT_OUT = "left out by --skip or --only"


class Unavailable(Exception):
    pass


def first_peer_call[Result](world: World, call: Callable[[], Result]) -> Result:
    """Raises Unavailable if a peer refuses on every rank, as it does when it lacks a feature."""
    results, refusal = [], None
    try:
        results.append(call())
    except (overlap.PeerError, torch.OutOfMemoryError, torch.AcceleratorError) as fault:
        fault.add_note("This is a fault of the run, so the peer is not skipped.")
        raise
    except (RuntimeError, ValueError, ImportError) as error:
        refusal = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    refusals = world.gather(refusal)
    if all(refusals):
        raise Unavailable(refusals[0])
    if any(refusals):
        raise overlap.OverlapError(f"a peer failed on only some ranks: {refusals}")
    return results[0]


def verify(trial: Trial, result: Any, kernel: str, what: str) -> None:
    try:
        trial.verify(result, kernel)
    except Mismatch as error:
        raise overlap.OverlapError(f"{what} is wrong: {error}") from error
    result.fill_(math.nan)  # The next contender may get this memory, and must write it itself.


def explained_call(trial: Trial, backend: str | Options) -> tuple[Work, overlap.Explanation]:
    """One of our backends is skipped only if it refuses beforehand."""
    try:
        return trial.caller(backend), trial.explain(backend)
    except overlap.UnsupportedError as reason:
        raise Unavailable(str(reason)) from reason


def choice_of(explained: overlap.Explanation) -> Record:
    return {"backend": explained.backend, "transport": explained.transport}
