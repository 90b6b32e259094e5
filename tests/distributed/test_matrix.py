"""The cases of `overlap check`: one launch for each rank count, one test for each case."""

import json
from fnmatch import fnmatch
from functools import cache

import pytest

from overlap.check.cases import all_cases
from overlap.check.drills import all_drills
from tests.distributed.ranks import ON_GPU, WITH_FUSED, run, torchrun

RANK_COUNTS = {ranks: [] if ranks == 3 else [pytest.mark.full] for ranks in (1, 2, 3, 4, 8)}
# Triton's interpreter is slow, so it runs with one rank count, and by default only these cases.
INTERPRETED_RANKS = 3
QUICK_FUSED = (
    *("fused_*-bf16-*-partial_tiles-", "fused_*-fp8-*-aligned-"),
    *("fault-absent_peer-fused_kernel", "fault-peer_disagrees-fused_kernel"),
)


def _pattern(ranks):
    """Eight CPU ranks are slow on few cores, and tell nothing new about gloo or local products."""
    return "-ring" if ranks == 8 and not ON_GPU else "-"


def _marks(ranks, name):
    quick = any(fnmatch(name, f"*{pattern}*") for pattern in QUICK_FUSED)
    return [pytest.mark.full] if "-fused_" in name and not quick else RANK_COUNTS[ranks]


@pytest.fixture(scope="module")
def launch(tmp_path_factory, request):
    full = request.config.getoption("--full")

    @cache
    def outcomes(ranks, interpreted):
        path = tmp_path_factory.mktemp("check") / "report.json"
        if interpreted:
            chosen = ["-k", "fused_"] if full else [f"-k{each}" for each in QUICK_FUSED]
            done = torchrun(
                ranks, "-m", "--", *WITH_FUSED, "overlap", "check", *chosen, f"--json={path}"
            )
        else:
            options = [f"--nproc={ranks}", f"--select={_pattern(ranks)}", f"--json={path}"]
            done = run(ranks, "-m", "overlap", "check", *options)
        (report,) = json.loads(path.read_text())["runs"] if path.exists() else [{}]
        return {case["name"]: case for case in report.get("cases", [])}, done.stdout[-3000:]

    return outcomes


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        pytest.param(ranks, case.name, marks=_marks(ranks, case.name))
        for ranks in RANK_COUNTS
        for case in (*all_cases(ON_GPU, ranks), *all_drills(ON_GPU, ranks))
        if _pattern(ranks) in case.name
    ],
)
def test_case(launch, ranks, name):
    outcomes, log = launch(ranks, not ON_GPU and ranks == INTERPRETED_RANKS and "-fused_" in name)
    if not outcomes:
        pytest.fail(f"the launch left no report:\n{log}", pytrace=False)
    outcome = outcomes[name]
    if outcome["status"] == "skipped" and ("-cublasmp" in name or "-fused_" in name):
        pytest.skip(outcome["detail"])
    assert outcome["status"] == "passed", outcome["detail"]


@pytest.mark.full
def test_on_nvshmems_heap(tmp_path):
    path = tmp_path / "report.json"
    options = ["--require=ring", f"--json={path}"]
    done = torchrun(3, "-m", "--", "tests.heaps", "overlap", "check", *options)
    assert done.returncode == 0, done.stdout[-3000:]
    (report,) = json.loads(path.read_text())["runs"]
    assert report["memory"] == "NVSHMEM"
    passed = [case["name"] for case in report["cases"] if case["status"] == "passed"]
    assert any("-subgroup-" in name for name in passed)
