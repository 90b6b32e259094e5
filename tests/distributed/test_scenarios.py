"""Runs every scenario in one launch of three ranks."""

import json

import pytest

from tests.distributed import protocol, quantised
from tests.distributed.ranks import torchrun
from tests.distributed.scenario import scenarios_in


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenarios") / "outcomes.json"
    done = torchrun(3, "-m", "tests.distributed.scenario", path)
    return json.loads(path.read_text()) if path.exists() else {}, done.stdout[-5000:]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=getattr(function, "pytestmark", []))
        for name, function in scenarios_in(protocol, quantised).items()
    ],
)
def test_scenario(launch, name):
    outcomes, log = launch
    assert name in outcomes, log
    assert outcomes[name] == [None] * 3, "\n".join(filter(None, outcomes[name]))
