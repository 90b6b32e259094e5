"""Buffers in NVSHMEM's memory.

There every rank of the world takes part in allocating and in freeing, and no wait is bounded. So we
take blocks from torch, never free them, and hand out ranges of them without NVSHMEM.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _SymmetricMemory

from overlap.comm.memory import SharedBuffer, make_room, together
from overlap.comm.team import Team, team_of
from overlap.errors import WorkspaceError
from overlap.layouts import round_up

RANGE_ALIGNMENT = 1024
BLOCK_UNIT = 2**21


class _Range(NamedTuple):
    nbytes: int
    block: int
    offset: int


def _new_block(world: Team, device: torch.device, nbytes: int) -> list[int]:
    """Each world rank's address of it; 0 for a rank on another host."""
    what = f"allocating {nbytes} bytes from NVSHMEM"
    together(world, what, lambda: make_room(device, nbytes))
    with torch.cuda.device(device):
        form = ((nbytes,), (1,), torch.uint8, device)
        tensor = together(world, what, lambda: _SymmetricMemory.empty_strided_p2p(*form))
        # Or Python's exit would free it, and wait for ranks that may be gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
        handle: Any = _SymmetricMemory.rendezvous(tensor, team_of(None).group.group_name)
    return [base and base + handle.offset for base in handle.buffer_ptrs]


class Heap:
    """All ranks have the same blocks, and each decides alone what lies where in its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[list[int]] = []
        self._free: list[_Range] = []

    def _best_fit(self, nbytes: int) -> _Range | None:
        return min((each for each in self._free if each.nbytes >= nbytes), default=None)

    def provide(self, world: Team, nbytes: int) -> None:
        """Collective over a team of all ranks. Then each can take as many bytes as it asked for."""
        lacking = 0 if self._best_fit(nbytes) else round_up(nbytes, BLOCK_UNIT)
        if wanted := max(world.exchange("growing NVSHMEM's memory", lacking)):
            self._blocks.append(_new_block(world, self._device, wanted))
            self._free.append(_Range(wanted, len(self._blocks) - 1, 0))

    def take(self, team: Team, nbytes: int) -> SharedBuffer:
        """Collective over `team`. Fails on every rank or on none."""
        found = self._best_fit(nbytes)
        answers = team.exchange(f"taking {nbytes} bytes of NVSHMEM's memory", found)
        if found is None or None in answers:
            raise WorkspaceError(
                f"the group needs {nbytes} more bytes, but NVSHMEM allocates over all ranks, so a "
                "subgroup cannot grow: first call overlap.reserve(...) for the largest call on "
                "every rank of the world, each with its own group"
            )
        self._free.remove(found)
        if found.nbytes > nbytes:
            self._free.append(_Range(found.nbytes - nbytes, found.block, found.offset + nbytes))
        addresses = [
            self._blocks[block][rank] + offset
            for rank, (_, block, offset) in zip(team.ranks, answers, strict=True)
        ]
        return SharedBuffer(addresses, None, lambda: self._give_back(found._replace(nbytes=nbytes)))

    def _give_back(self, freed: _Range) -> None:
        for other in [each for each in self._free if each.block == freed.block]:
            low, high = sorted((freed, other), key=lambda each: each.offset)
            if low.offset + low.nbytes == high.offset:
                self._free.remove(other)
                freed = low._replace(nbytes=low.nbytes + high.nbytes)
        self._free.append(freed)


@cache
def _heap(device: torch.device, for_world: bool) -> Heap:
    """Apart, so that a group of all ranks, which can grow, never takes what subgroups reserved."""
    return Heap(device)


def _is_world(team: Team) -> bool:
    return team.size == dist.get_world_size()


def allocate_from_heap(team: Team, device: torch.device, nbytes: int) -> SharedBuffer:
    heap, nbytes = _heap(device, _is_world(team)), round_up(nbytes, RANGE_ALIGNMENT)
    if _is_world(team):
        heap.provide(team, nbytes)
    return heap.take(team, nbytes)


def provide_for_subgroup(team: Team, device: torch.device, nbytes: int) -> None:
    """Collective over the world, unless `team` has all of its ranks."""
    if not _is_world(team):
        _heap(device, False).provide(team_of(None), nbytes)
