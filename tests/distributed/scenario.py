"""The worker that runs scenarios, and what they build on.

A scenario is a function that every rank calls with its `Rank`. Each gets a closed, fresh group.
"""

import contextlib
import inspect
import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

import torch

import overlap
from overlap.check.cases import Case
from overlap.check.trial import Trial
from overlap.workers import joined, watch


class Rank:
    def __init__(self, world):
        self.world = world
        self.rank, self.size, self.device = world
        self.on_gpu = self.device.type == "cuda"
        self.group = torch.distributed.group.WORLD
        self._trials = 0

    def _available(self, *backends):
        one = torch.ones(1, 1, device=self.device)
        for backend in backends:
            with contextlib.suppress(overlap.UnsupportedError):
                overlap.explain("gemm_all_reduce", one, one, backend=backend)
                yield backend

    def linked(self):
        """The backends that keep all of the protocol's rules."""
        return [*self._available("ring", overlap.Fused("kernel"), overlap.Fused("copies"))]

    def backends(self):
        return [*self.linked(), *self._available("torch", "cublasmp")]

    def trial(self, operation, sizes=(8, 16, 32), group=None, **axes):
        """Small integers, which are new each time and give exact results."""
        self._trials += 1
        case = Case(operation, f"trial {self._trials}", **{"data": "integers", **axes})
        rank, size = (group.rank(), group.size()) if group else (self.rank, self.size)
        return Trial(case, group, rank, size, self.device, sizes)

    def check(self, operation, sizes=(8, 16, 32), backend="ring", group=None):
        trial = self.trial(operation, sizes, group)
        result = trial.caller(backend)()
        overlap.synchronize(group)
        trial.verify(result, "")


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
                scenario(Rank(world))
            except BaseException:  # pytest's own failures are not Exceptions.
                failure = f"rank {world.rank}: {traceback.format_exc()}"
            outcomes[name] = world.gather(failure)
            if world.rank == 0:
                Path(path).write_text(json.dumps(outcomes))
            overlap.configure(timeout=20)
            overlap.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
