"""Ranks agree through a store that may hold what earlier groups of the same name left there."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from overlap.comm.meeting import Absence, Meeting


def meetings(store, size):
    return [Meeting(store, rank, size) for rank in range(size)]


def exchange(present, label, timeout=20):
    with ThreadPoolExecutor(len(present)) as pool:
        calls = [pool.submit(m.exchange, f"{label}{r}", timeout) for r, m in enumerate(present)]
    return [call.result() for call in calls]


@pytest.mark.parametrize("earlier_size", [2, 3, 4])
def test_an_earlier_group_leaves_no_trace_however_it_ended(earlier_size):
    store = dist.HashStore()
    earlier = meetings(store, earlier_size)
    exchange(earlier, "old")
    with pytest.raises(Absence):
        exchange(earlier[:1], "unanswered", 0.05)
    for _ in range(20):
        later = meetings(store, 3)
        for label in "ab":
            assert exchange(later, label) == [[f"{label}{rank}" for rank in range(3)]] * 3


@pytest.mark.parametrize("earlier_size", [0, 3, 4])
def test_exactly_the_absent_rank_is_named(earlier_size):
    store = dist.HashStore()
    if earlier_size:
        exchange(meetings(store, earlier_size), "old")
    with pytest.raises(Absence) as raised:
        exchange(meetings(store, 3)[:2], "new", 0.5)
    assert raised.value.args == (2,)


def test_the_store_does_not_fill_up():
    store = dist.HashStore()
    ranks = meetings(store, 3)
    for _ in range(10):
        exchange(ranks, "")
        for each in ranks:
            each.adjourn()
    assert store.num_keys() == 2 * len(ranks)
