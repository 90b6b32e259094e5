"""What the tests of repeated calls share."""

from contextlib import contextmanager
from unittest import mock

import torch

from overlap.plan.tape import Tape, Tapes


def integers(*shape, device="cpu", generator=None):
    """Small enough for exact products in BF16."""
    return torch.randint(-1, 2, shape, generator=generator).to(device, torch.bfloat16)


def assert_exact(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextmanager
def replays():
    """Gives a list with an entry for each call that a tape has served."""
    played, original = [], Tape.play

    def play(tape, bases):
        results = original(tape, bases)
        played.extend([] if results is None else [None])
        return results

    with mock.patch.object(Tape, "play", play):
        yield played


def without_replays():
    """For a test that counts calls of the functions which a replay skips."""
    return mock.patch.multiple(Tapes, find=lambda *_: None, learn=lambda *given: given[-1]())


def warm_up(call):
    """A call that makes the workspace grow does not count, so the fourth is surely a replay."""
    for _ in range(3):
        call()
    with replays() as played:
        call()
    assert played
