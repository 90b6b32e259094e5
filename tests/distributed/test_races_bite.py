"""Without any one of its waits or releases, the protocol fails `overlap check` and the soak."""

import json
import sysconfig

import pybind11
import pytest

from tests.distributed.ranks import torchrun
from tests.mutants import CSRC, Build

pytestmark = pytest.mark.full
WAITS_AND_RELEASE = ("no wait for data", "no wait for a free slot", "no release of slots")
WRONG_OR_LATE = ("wrong results", "differs in", "PeerError")


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    headers = (pybind11.get_include(), sysconfig.get_path("include"))
    flags = ["-fPIC", "-fvisibility=hidden", *(f"-I{folder}" for folder in headers)]
    build = Build(tmp_path_factory.mktemp("mutants"), sorted(CSRC.rglob("*.cpp")), flags)
    return lambda mutant: build.linked(mutant, "-shared", "-ldl")


@pytest.fixture
def outcome(tmp_path):
    def run(mutant, option, ranks=3):
        path = tmp_path / "report.json"
        options = [option, "--device=cpu", "--timeout=3", f"--json={path}"]
        done = torchrun(ranks, "-m", "--", "tests.mutants", mutant, "overlap", "check", *options)
        assert path.exists(), done.stdout[-3000:]
        (case,) = json.loads(path.read_text())["runs"][0]["cases"]
        return case["status"], case["detail"]

    return run


def assert_caught(status, detail, signs=WRONG_OR_LATE):
    assert status == "failed"
    assert any(sign in detail for sign in signs), detail


def test_the_intact_build_passes(extension, outcome):
    assert outcome(extension(None), "-kfault-buffer_reuse-ring") == ("passed", "")


@pytest.mark.parametrize("option", ["-kfault-buffer_reuse-ring", "--soak=500"])
@pytest.mark.parametrize("mutant", WAITS_AND_RELEASE)
def test_ring(extension, outcome, mutant, option):
    assert_caught(*outcome(extension(mutant), option))


@pytest.mark.parametrize("mutant", WAITS_AND_RELEASE)
def test_fused(outcome, mutant):
    assert_caught(*outcome(mutant, "-kfault-buffer_reuse-fused_kernel"))


def test_start(outcome):
    assert_caught(*outcome("no wait for cleared flags", "-kfault-early_signal"))


def test_blame(outcome):
    found = outcome("no search for the culprit", "-kfault-absent_peer_holds_up_another-ring", 4)
    assert_caught(*found, ["the error does not say"])
