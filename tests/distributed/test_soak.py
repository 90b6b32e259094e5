"""`overlap check --soak`, and that its eye on memory is open."""

import json

import pytest

from overlap.cli.main import main
from tests.distributed.ranks import WITH_FUSED, run, torchrun


def soak(tmp_path, ranks, calls, *before):
    path = tmp_path / "soak.json"
    options = [f"--soak={calls}", "--require=ring", f"--json={path}"]
    done = torchrun(ranks, "-m", "--", *before, "overlap", "check", *options)
    assert path.exists(), done.stdout[-3000:]
    (case,) = json.loads(path.read_text())["runs"][0]["cases"]
    return case["status"], case["detail"]


@pytest.mark.parametrize(
    ("ranks", "calls", "before"),
    [
        (2, 500, ()),
        pytest.param(4, 20_000, (), marks=pytest.mark.full),
        pytest.param(2, 200, WITH_FUSED, marks=pytest.mark.full),
    ],
)
def test_it_passes(tmp_path, ranks, calls, before):
    status, detail = soak(tmp_path, ranks, calls, *before)
    assert (status, detail.partition(".")[0]) == ("passed", f"{calls} calls were right")


@pytest.mark.full
def test_a_leak_is_caught(tmp_path):
    status, detail = soak(tmp_path, 2, 1000, "tests.mutants", "a leak")
    assert status == "failed"
    assert "grew by" in detail


@pytest.mark.full
def test_results_repeat_from_run_to_run(tmp_path):
    path = tmp_path / "report.json"
    done = run(3, "-m", "overlap", "check", "--nproc", "3", "3", "-kbit_for_bit", f"--json={path}")
    assert done.returncode == 0, done.stdout[-3000:]
    first, second = (
        [case["detail"] for case in report["cases"] if case["status"] == "passed"]
        for report in json.loads(path.read_text())["runs"]
    )
    assert first == second
    assert first[0].startswith("digest ")


@pytest.mark.parametrize(
    ("option", "message"), [("--nproc=1", "two or more ranks"), ("-kring", "takes no -k")]
)
def test_a_mistake_is_named(option, message):
    with pytest.raises(SystemExit, match=message):
        main(["check", "--soak=10", option])
