"""The worker that runs scenarios.

A scenario is a function that every rank calls with its `Stage`. Each gets a closed, fresh group.
"""

import inspect
import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

import torch

import overlap
from overlap.check.stage import Stage
from overlap.workers import joined, watch


def scenarios_in(*modules):
    return {
        f"{short}.{name}": function
        for short in modules
        for module in [import_module(f"tests.distributed.{short}")]
        for name, function in vars(module).items()
        if inspect.isfunction(function)
        and function.__module__ == module.__name__
        and name[0] != "_"
    }


def main(path, *names):
    outcomes = {}
    with joined(None) as world:
        for name in names:
            scenario = scenarios_in(name.split(".")[0])[name]
            marks = [mark.name for mark in getattr(scenario, "pytestmark", [])]
            if "gpu" in marks and world.device.type != "cuda":
                continue
            watch(600 if "full" in marks else 180, name)
            overlap.configure(timeout=20)
            failure = None
            try:
                scenario(Stage(world, torch.distributed.group.WORLD))
            except BaseException:  # pytest's own failures are not Exceptions.
                failure = f"rank {world.rank}: {traceback.format_exc()}"
            outcomes[name] = world.gather(failure)
            if world.rank == 0:
                Path(path).write_text(json.dumps(outcomes))
            overlap.configure(timeout=20)
            overlap.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
