"""Scenarios for NVSHMEM's memory, which only all ranks together can allocate."""

from unittest import mock

import pytest
import torch.distributed as dist

import overlap
from overlap.check.stage import LINKED, OPERATIONS, Stage
from overlap.comm import heap


def _new_blocks():
    return mock.patch.object(heap, "_new_block", wraps=heap._new_block)


@pytest.mark.full
def a_subgroup_needs_a_reserve_by_all_ranks_and_cannot_grow(me):
    pair, _ = dist.new_subgroups(2)
    overlap.configure(pair, timeout=20)
    own = Stage(me.world, pair)
    with pytest.raises(overlap.WorkspaceError, match=r"subgroup cannot grow.*overlap\.reserve"):
        own.check("ag")
    rows = 2048 * (1 + me.rank // 2)  # The two pairs need not be alike.
    overlap.reserve(2 * rows, 256, group=pair, device=me.device)
    me.check("ag", (4096, 16, 256))  # The world does not take what the pairs have reserved.
    for backend in own.available(LINKED):
        for operation in OPERATIONS:
            own.check(operation, (rows, 256, 256), backend)
    with pytest.raises(overlap.WorkspaceError, match="subgroup cannot grow"):
        own.check("ag", (8 * rows, 16, 256))
    own.check("rs")
    overlap.reserve(16 * rows, 256, group=pair, device=me.device)
    own.check("ag", (8 * rows, 16, 256))
    overlap.close(pair)


@pytest.mark.full
def closed_and_outgrown_memory_is_used_again(me):
    def grow_and_close():
        for rows in (8, 700, 3000):
            me.check("ag", (rows, 16, 256))
        overlap.close()

    for _ in range(2):
        grow_and_close()
    with _new_blocks() as new_block:
        for _ in range(5):
            grow_and_close()
    assert not new_block.called


@pytest.mark.full
def memory_that_a_peer_may_still_write_is_not_used_again(me):
    group = me.new_group()
    first = Stage(me.world, group)
    first.check("ag")
    abandoned = first.link.transport.control
    dist.destroy_process_group(group)
    del first, group
    me.check("ag")
    assert me.link.transport.control != abandoned
