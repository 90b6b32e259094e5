"""`overlap tune` as a user starts it, and training on the profile that it leaves."""

import json
import shutil

import pytest
import torch

from overlap.backends.tuning.file import merge, read
from overlap.backends.tuning.machine import Machine, Rig, versions_that_matter
from overlap.options import Torch, to_text
from tests.distributed.ranks import run, torchrun
from tests.distributed.scenario import scenarios_in

# The MLP of the preset "tiny" on two ranks, at a token count that was not tuned.
TRAINING = """
import torch, overlap
from overlap.backends import choice
from overlap.workers import joined

lookups, tuned = [], choice.tuned
choice.tuned = lambda *call: lookups.append(tuned(*call)) or lookups[-1]
with joined("cpu"):
    x = torch.randn(20, 256).bfloat16().requires_grad_()
    up, down = (torch.randn(width, 256).bfloat16() for width in (512, 256))
    hidden = overlap.all_gather_gemm(x, up.t(), scaling="fp8")
    overlap.gemm_reduce_scatter(hidden[:, :256], down.t(), scaling="fp8").sum().backward()
    assert len(lookups) >= 4 and all(lookups), lookups
"""


def overlap_command(tmp_path, profile, *arguments):
    report = tmp_path / "report.json"
    options = ["--device=cpu", f"--json={report}"]
    done = run(1, "-m", "overlap", *arguments, *options, OVERLAP_PROFILE=str(profile))
    assert done.returncode == 0, done.stdout
    return done.stdout, json.loads(report.read_text())["runs"][0]


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    profile = folder / "new folder/profile.json"
    options = ["tune", "--preset=tiny", "--tokens=32", "--rounds=1", "--scaling=fp8"]
    return profile, *overlap_command(folder, profile, *options)


def test_tune_saves_the_fastest_of_each_race(tuning):
    profile, printed, report = tuning
    assert f"Saved in {profile}" in printed and "ProfileWarning" not in printed
    (section,) = read(profile)
    assert section.machine == Machine(
        Rig("CPU", 2, 1, False), versions_that_matter(torch.device("cpu"))
    )
    fastest = []
    for record in report["records"]:
        times = record["microseconds"]
        assert set(times) == {"auto", "ring 1", "ring 2", "torch 1", "torch 2", "torch 4"}
        fastest.append((record["k"], record["n"], min(set(times) - {"auto"}, key=times.get)))
    saved = [(kind.k, *kind.widths, to_text(rows[32])) for kind, rows in section.winners.items()]
    assert len(saved) == 8 and sorted(saved) == sorted(fastest)


@pytest.mark.full
def test_a_preset_covers_the_forward_and_backward_pass(tuning, tmp_path):
    (script := tmp_path / "training.py").write_text(TRAINING)
    done = torchrun(2, script, OVERLAP_PROFILE=str(tuning[0]))
    assert done.returncode == 0, done.stdout


@pytest.mark.full
def test_tuning_again_adds_to_the_profile_without_following_it(tuning, tmp_path):
    (section,) = read(profile := shutil.copy(tuning[0], tmp_path / "profile.json"))
    small = {kind._replace(k=8, widths=(8,)): {32: Torch()} for kind in section.winners}
    merge(profile, section.machine, small)
    options = ["tune", "--shape=32x8x8", "--rounds=1", "--scaling=fp8"]
    _, report = overlap_command(tmp_path, profile, *options)
    assert [record["untuned"] for record in report["records"]] == ["ring", "ring"]
    _, report = overlap_command(tmp_path, profile, "info")
    assert report["profile"] == {"path": str(profile), "state": f"in use: 12 entries in {profile}"}


def test_ranks_follow_a_profile_together_or_not_at_all(tmp_path):
    path, names = tmp_path / "outcomes.json", scenarios_in("profiles")
    done = torchrun(2, "-m", "tests.distributed.scenario", path, *names)
    assert done.returncode == 0, done.stdout
    outcomes = json.loads(path.read_text())
    assert list(outcomes) == list(names)
    failures = [failure for ranks in outcomes.values() for failure in ranks if failure]
    assert not failures, "\n".join(failures)
