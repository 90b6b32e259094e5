"""What the tuning profile tells `auto`. A group follows it only if all of its ranks would."""

import hashlib
import json
import os
import warnings
from typing import NamedTuple

import torch

from overlap.backends.tuning.file import (
    VARIABLE,
    Kind,
    ProfileError,
    Winners,
    entry_records,
    kind_and_rows,
    profile_path,
    read,
)
from overlap.backends.tuning.machine import Rig, rig_of_team, versions_that_matter
from overlap.comm.team import Team
from overlap.options import CublasMp, Options
from overlap.problem import Problem

# An entry serves row counts up to this factor above and below its own.
REACH = 1.5


class ProfileWarning(UserWarning):
    """There is a tuning profile, and it is not used."""


class Profile(NamedTuple):
    winners: Winners
    state: str
    faulty: bool = False


def _own_profile(rig: Rig, device: torch.device) -> Profile:
    if (path := profile_path()) is None:
        return Profile({}, f"turned off by an empty {VARIABLE}")
    if (sections := read(path)) is None:
        if VARIABLE in os.environ:
            raise ProfileError(path, f"does not exist, though {VARIABLE} names it")
        return Profile({}, f"no file at {path}")
    same_rig = [each for each in sections if each.machine.rig == rig]
    if not same_rig:
        rigs = " and ".join(dict.fromkeys(str(each.machine.rig) for each in sections)) or "nothing"
        raise ProfileError(path, f"is stale: it was measured for {rigs}, not for {rig}")
    versions = versions_that_matter(device)
    for machine, winners in same_rig:
        if machine.versions == versions:
            count = sum(map(len, winners.values()))
            return Profile(winners, f"{count} {'entry' if count == 1 else 'entries'} in {path}")
    latest = same_rig[-1].machine.versions
    changes = ", ".join(
        f"{name} was {latest.get(name, 'none')} and is {versions.get(name, 'none')}"
        for name in versions | latest
        if latest.get(name) != versions.get(name)
    )
    raise ProfileError(path, f"is stale: {changes}")


def agreed_profile(team: Team, device: torch.device) -> Profile:
    """Collective. It reads the file afresh."""
    if team.size == 1:
        return Profile({}, "not needed by a single rank")
    rig = rig_of_team(team, device)
    try:
        own = _own_profile(rig, device)
    except ProfileError as error:
        own = Profile({}, str(error), faulty=True)
    digest = hashlib.sha256(json.dumps(entry_records(own.winners)).encode()).hexdigest()[:8]
    answers = team.exchange("comparing tuning profiles", [digest, own.state, own.faulty])
    digests, states, faults = zip(*answers, strict=True)
    if len(set(digests)) == 1 and (not any(faults) or len(set(states)) == 1):
        return own
    ranks_by_state: dict[str, list[str]] = {}
    for rank, (digest, state, _) in zip(team.ranks, answers, strict=True):
        # Two hosts may hold different entries under one path.
        ambiguous = any(other != digest and same == state for other, same, _ in answers)
        label = f"{state} (checksum {digest})" if ambiguous else state
        ranks_by_state.setdefault(label, []).append(str(rank))
    each = "; ".join(f"rank {', '.join(ranks)}: {state}" for state, ranks in ranks_by_state.items())
    return Profile({}, f"the ranks' tuning profiles differ ({each})", faulty=True)


def _winners(team: Team, device: torch.device) -> Winners:
    profile = agreed_profile(team, device)
    if profile.faulty:
        warnings.warn(
            f'{profile.state}. backend="auto" chooses without a profile. `overlap tune` makes '
            f"one, and an empty {VARIABLE} turns profiles off",
            ProfileWarning,
            stacklevel=1,
        )
    return profile.winners


def ignore_profile(team: Team, device: torch.device) -> None:
    """Until the team is closed. Every rank must call it, before its first call with "auto"."""
    team.once(("profile", device), dict)


def _nearest(winners: Winners, kind: Kind, rows: int) -> Options | None:
    by_rows = winners.get(kind, {})
    # The row count breaks ties, since the ranks' files may list their entries in any order.
    distances = [(max(rows, each) / min(rows, each), each) for each in by_rows if rows]
    distance, nearest = min(distances, default=(REACH + 1, 0))
    return by_rows[nearest] if distance <= REACH else None


def tuned(team: Team, device: torch.device, problem: Problem) -> Options | None:
    """The measured winner, the same on every rank. Collective the first time for a device."""
    winners = team.once(("profile", device), lambda: _winners(team, device))
    if not winners:
        return None
    kind, rows = kind_and_rows(problem, team.size)
    if exact := _nearest(winners, kind, rows):
        return exact
    # A list of weights behaves like one wide weight, except that cuBLASMp gathers for each.
    joined = _nearest(winners, kind._replace(widths=(sum(kind.widths),)), rows)
    return None if isinstance(joined, CublasMp) else joined
