"""The parts of shared memory that need neither peers nor a GPU."""

import os
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from overlap.comm import memory


def test_an_anonymous_file_needs_no_help_from_os_and_is_not_inherited(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(memory._anonymous_file(), "r+b") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:overlap")
        assert not os.get_inheritable(file.fileno())


@pytest.fixture
def lockstep():
    """Rank 1 of 2. The prefix makes calls come from C++, as those of torch's rendezvous do."""
    sent = []

    def exchange(what, value=None):
        sent.append(value)
        return [b"\x00\xff".hex(), value]

    store = memory._LockstepStore(SimpleNamespace(exchange=exchange))
    yield dist.PrefixStore("rendezvous", store), sent


def test_the_rendezvous_gathers_in_one_exchange(lockstep):
    store, sent = lockstep
    store.set("7/1", b"\x80\x00")
    assert store.multi_get(["7/0", "7/1"]) == [b"\x00\xff", b"\x80\x00"]
    assert len(sent) == 1


@pytest.mark.skipif(not hasattr(dist.Store, "barrier"), reason="this torch does not expose it")
def test_the_rendezvous_barrier_is_one_exchange(lockstep):
    store, sent = lockstep
    store.barrier("8", 2)
    assert sent == [None]
