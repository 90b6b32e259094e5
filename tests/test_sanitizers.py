"""The schedule and the host transport under ThreadSanitizer and AddressSanitizer."""

import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.mutants import CSRC, IN_CPP, Build

pytestmark = pytest.mark.full
SOURCES = [
    Path(__file__).with_name("ring_stress.cpp"),
    *(CSRC / f"ring/{name}.cpp" for name in ("schedule", "transport", "host_transport")),
]


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    @cache
    def build(sanitizers):
        flags = ["-g", "-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        return Build(tmp_path_factory.mktemp("sanitizer"), SOURCES, flags)

    def run(sanitizers, mutant=None):
        # Older ThreadSanitizers cannot start where addresses are widely randomised.
        command = ["setarch", "--addr-no-randomize", build(sanitizers).linked(mutant)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_host_transport_is_clean(stress, sanitizers):
    done = stress(sanitizers)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


@pytest.mark.parametrize("mutant", IN_CPP)
def test_a_mutant_is_caught(stress, mutant):
    done = stress("thread", mutant)
    assert done.returncode != 0
    assert "ThreadSanitizer: data race" in done.stderr or "FAILED" in done.stderr, done.stderr
