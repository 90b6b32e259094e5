"""The cases of `overlap check`: one launch for each rank count, one test for each case."""

import json
from functools import cache

import pytest

from overlap.check.cases import all_cases
from tests.distributed.ranks import ON_GPU, run

RANK_COUNTS = {ranks: [] if ranks == 3 else [pytest.mark.full] for ranks in (1, 2, 3, 4, 8)}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @cache
    def outcomes(ranks):
        path = tmp_path_factory.mktemp("check") / "report.json"
        done = run(ranks, "-m", "overlap", "check", f"--nproc={ranks}", f"--json={path}")
        (report,) = json.loads(path.read_text())["runs"] if path.exists() else [{}]
        return {case["name"]: case for case in report.get("cases", [])}, done.stdout[-3000:]

    return outcomes


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        pytest.param(ranks, case.name, marks=marks)
        for ranks, marks in RANK_COUNTS.items()
        for case in all_cases(ON_GPU, ranks)
    ],
)
def test_case(launch, ranks, name):
    outcomes, log = launch(ranks)
    if not outcomes:
        pytest.fail(f"the launch left no report:\n{log}", pytrace=False)
    outcome = outcomes[name]
    if outcome["status"] == "skipped" and "-cublasmp-" in name:
        pytest.skip(outcome["detail"])
    assert outcome["status"] == "passed", outcome["detail"]
