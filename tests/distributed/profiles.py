"""Scenarios in which real ranks hold the same tuning profile, or do not."""

import os
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import overlap
from overlap.backends.tuning.file import Kind, merge
from overlap.backends.tuning.machine import Machine, rig_of_team, versions_that_matter
from overlap.backends.tuning.profile import ProfileWarning
from overlap.comm.operation import Operation
from overlap.comm.team import team_of
from overlap.formats import Format
from overlap.options import CublasMp, Ring, Torch

_BF16 = Format(torch.bfloat16)
_KIND = Kind(Operation.ALL_GATHER, _BF16, _BF16, torch.bfloat16, 32, (16,))


@contextmanager
def _profile(me, winner, **versions):
    """A file of this rank's own."""
    rig = rig_of_team(team_of(None), me.device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        machine = Machine(rig, versions_that_matter(me.device) | versions)
        merge(path, machine, {_KIND: {8 * me.size: winner}})
        with mock.patch.dict(os.environ, OVERLAP_PROFILE=str(path)):
            yield path


def _auto(me):
    """Runs "auto" twice, and returns its backend and what it warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        me.check("ag", backend="auto")
        me.check("ag", backend="auto")
        backend = me.trial("ag").explain("auto").backend
    return backend, [str(each.message) for each in caught if each.category is ProfileWarning]


def _untuned_and_another(me):
    with mock.patch.dict(os.environ, OVERLAP_PROFILE=""):
        untuned, _ = _auto(me)
    overlap.close()
    return untuned, Ring(1) if untuned == "torch" else Torch()


def _expect_unused(me, untuned, *causes):
    backend, (warning,) = _auto(me)
    assert backend == untuned
    assert all(cause in warning for cause in causes), warning


def equal_entries_are_followed_wherever_they_are_kept(me):
    _, winner = _untuned_and_another(me)
    with _profile(me, winner):
        assert _auto(me) == (winner.name, [])


def different_entries_are_not_followed(me):
    untuned, winner = _untuned_and_another(me)
    with _profile(me, Ring(2) if me.rank == 1 else winner):
        _expect_unused(me, untuned, "profiles differ", "rank 0: 1 entry", "rank 1: 1 entry")


def a_profile_that_one_rank_lacks_is_not_followed(me):
    untuned, winner = _untuned_and_another(me)
    with _profile(me, winner):
        if me.rank == 1:
            os.environ["OVERLAP_PROFILE"] = ""
        _expect_unused(me, untuned, "rank 1: turned off")


def a_profile_that_is_damaged_on_one_rank_is_not_followed(me):
    untuned, winner = _untuned_and_another(me)
    with _profile(me, winner) as path:
        if me.rank == 0:
            path.write_text("{")
        _expect_unused(me, untuned, f"rank 0: the tuning profile {me.world.gather(path)[0]} is dam")


def a_profile_that_is_stale_on_one_rank_is_not_followed(me):
    untuned, winner = _untuned_and_another(me)
    with _profile(me, winner, **({"torch": "1.0"} if me.rank == 1 else {})):
        _expect_unused(me, untuned, "rank 1: the tuning profile", "torch was 1.0")


def a_winner_that_cannot_run_is_passed_over(me):
    untuned, _ = _untuned_and_another(me)
    expected = "cublasmp" if "cublasmp" in me.available() else untuned
    with _profile(me, CublasMp()):
        assert _auto(me)[0] == expected
