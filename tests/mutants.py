"""Copies of the protocol that lack one wait or one release, to show that the checks notice.

`python -m tests.mutants MUTANT MODULE [ARGUMENT ...]` runs a module with one. MUTANT is the path
of an extension, or a name in IN_PYTHON.
"""

import importlib.util
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CSRC = Path(__file__).parents[1] / "csrc"
# The file, its text, and what takes the text's place.
IN_CPP = {
    "no wait for data": ("schedule", "take_arrivals(lane, exchange, step, step + 1);", ""),
    "no wait for a free slot": ("schedule", "kPushed) take_credits(exchange);", "kPushed) {}"),
    "no release of slots": ("host_transport", "publish(image_.credit_route[step], kCredit)", "{}"),
    "no release ordering": ("host_transport", "__ATOMIC_RELEASE", "__ATOMIC_RELAXED"),
}


class Build:
    """Compiles each source once, and again only where a mutant changes it."""

    def __init__(self, folder, sources, flags):
        self._folder, self._command = folder, ["c++", "-std=c++17", "-pthread", f"-I{CSRC}", *flags]
        with ThreadPoolExecutor(2) as pool:
            self._objects = dict(zip(sources, pool.map(self._compiled, sources), strict=True))

    def _compiled(self, source):
        path = self._folder / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([*self._command, "-c", source, "-o", path], check=True)
        return path

    def linked(self, mutant, *flags):
        objects = dict(self._objects)
        if mutant:
            name, text, replacement = IN_CPP[mutant]
            original, changed = CSRC / f"ring/{name}.cpp", self._folder / "mutant.cpp"
            assert original.read_text().count(text) == 1
            changed.write_text(original.read_text().replace(text, replacement))
            objects[original] = self._compiled(changed)
        path = self._folder / (mutant or "intact").replace(" ", "_")
        subprocess.run([*self._command, *objects.values(), *flags, "-o", path], check=True)
        return path


def _without_wait(flag):
    from overlap.kernels import signals
    from tests.interpreter import OFFSETS, _number

    def await_flags(control, size, flags, first, last, *rest, wait=signals.await_flags):
        skipped = _number(flags) - _number(control) == OFFSETS[flag]
        return wait(control, size, flags, first, 0 if skipped else last, *rest)

    signals.await_flags = await_flags


def _without_release():
    from overlap.kernels import flags

    flags.give_credits = lambda *_: None


def _without_meeting():
    from overlap.comm.link import Link

    Link._meet = lambda link: None


def _without_blame():
    from overlap.comm.faults import Roster

    Roster._culprit = lambda roster, awaited: awaited


def _with_a_leak():
    from overlap.plan.tape import Tape

    play, kept = Tape.play, []
    Tape.play = lambda tape, bases: kept.append(bases) or play(tape, bases)


IN_PYTHON = {
    "no wait for data": lambda: _without_wait("arrival"),
    "no wait for a free slot": lambda: _without_wait("credit"),
    "no release of slots": _without_release,
    "no wait for cleared flags": _without_meeting,
    "no search for the culprit": _without_blame,
    "a leak": _with_a_leak,
}

if __name__ == "__main__":
    _, mutant, *sys.argv = sys.argv
    if mutant in IN_PYTHON:
        if "fused" in " ".join(sys.argv):
            importlib.import_module("tests.interpreter").install()
        IN_PYTHON[mutant]()
    else:
        loader = importlib.machinery.ExtensionFileLoader("overlap._C", mutant)
        spec = importlib.util.spec_from_loader(loader.name, loader)
        sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[loader.name])
    runpy.run_module(sys.argv[0], run_name="__main__")
