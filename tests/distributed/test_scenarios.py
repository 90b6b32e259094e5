"""Runs each set of scenarios in one launch."""

import json
from functools import cache

import pytest

from tests.distributed.ranks import WITH_FUSED, torchrun
from tests.distributed.scenario import scenarios_in

# Megatron is apart because it patches torch to run on the CPU.
LAUNCHES = {
    ("protocol", "gradients", "repeats"): 3,
    ("layers", "styles", "huggingface"): 3,
    ("megatron_core",): 3,
    ("fsdp",): 4,
    ("fusion",): 3,
    ("nvshmem",): 4,
}
RUNNERS = {("fusion",): WITH_FUSED, ("nvshmem",): ("tests.heaps",)}


@pytest.fixture(scope="module")
def launch(tmp_path_factory, request):
    selected = {
        item.callspec.params["name"]
        for item in request.session.items
        if item.module is request.module
    }

    @cache
    def outcomes(modules):
        path = tmp_path_factory.mktemp("scenarios") / "outcomes.json"
        names = [name for name in scenarios_in(*modules) if name in selected]
        module = [*RUNNERS.get(modules, ()), "tests.distributed.scenario"]
        done = torchrun(LAUNCHES[modules], "-m", *module, path, *names)
        return json.loads(path.read_text()) if path.exists() else {}, done.stdout[-5000:]

    return outcomes


@pytest.mark.parametrize(
    ("modules", "name"),
    [
        pytest.param(modules, name, id=name, marks=getattr(function, "pytestmark", []))
        for modules in LAUNCHES
        for name, function in scenarios_in(*modules).items()
    ],
)
def test_scenario(launch, modules, name):
    outcomes, log = launch(modules)
    if name not in outcomes:
        pytest.fail(f"the launch ended early:\n{log}", pytrace=False)
    if failures := list(filter(None, outcomes[name])):
        pytest.fail("\n".join(failures), pytrace=False)
