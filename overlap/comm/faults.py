"""Tells the ranks of a ring who is to blame for a fault."""

import ctypes
import os
import time
import weakref

import psutil
import torch

from overlap.comm.memory import SharedBuffer, allocate_on_host
from overlap.comm.operation import Operation
from overlap.comm.team import Team

# As in csrc/ring/control.h.
NO_ARRIVAL, NO_CREDIT, MISMATCH, ABANDONED = 1, 2, 3, 4
# For the other ranks' calls to run into a fault.
GRACE_SECONDS = 0.25


class _Entry(ctypes.Structure):
    _fields_ = (("fault", ctypes.c_uint32), ("pid", ctypes.c_uint32), ("timeout", ctypes.c_double))


ENTRY_BYTES = ctypes.sizeof(_Entry)


def _has_exited(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Roster:
    """An entry for each rank in host memory, which all can read whatever their GPUs are doing.

    A rank's `fault` is set once one of its calls has run into one.
    """

    def __init__(self, team: Team, entries: SharedBuffer) -> None:
        self._rank, self._ranks, self._memory = team.rank, team.ranks, entries
        self._entries = [_Entry.from_address(address) for address in entries.addresses]
        self.status = entries.addresses[team.rank]
        self._entries[team.rank].pid = os.getpid()

    def set_timeout(self, seconds: float) -> None:
        self._entries[self._rank].timeout = seconds

    def describe(self, word: int, growing_for: Operation | None = None) -> str:
        step, rank, code, cause = word.to_bytes(4, "little")
        reporter, title = self._ranks[rank], Operation(code).title
        if growing_for and code == Operation.GROWTH:
            title = f"{growing_for.title} (growing the workspace)"
        peer = (rank + (-step if cause == NO_CREDIT else step)) % len(self._ranks)
        if cause == ABANDONED:
            return f"rank {reporter} raised an error in the middle of {title}"
        if cause == MISMATCH:
            return (
                f"in {title}, rank {reporter} got a message from rank {self._ranks[peer]} that "
                "belongs to another operation, shape, type or scaling"
            )
        peer = self._culprit(peer)
        name = f"rank {self._ranks[peer]}"
        awaited = (
            f"data from {name}" if cause == NO_ARRIVAL else f"{name} to finish the call before"
        )
        fate = f"; {name} has exited" if _has_exited(self._entries[peer].pid) else ""
        seconds = self._entries[rank].timeout
        return f"in {title}, rank {reporter} waited more than {seconds:g} s for {awaited}{fate}"

    def _culprit(self, awaited: int) -> int:
        """The rank that a wait names may itself have been waiting, for one that is in no call."""
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            absent = [rank for rank, entry in enumerate(self._entries) if not entry.fault]
            if len(absent) <= 1 or time.monotonic() > deadline:
                return awaited if awaited in absent or not absent else absent[0]
            time.sleep(0.001)


def _unregister(device: torch.device, address: int, memory: SharedBuffer) -> None:
    """Holds `memory` until the GPU is done with it."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def shared_roster(team: Team, device: torch.device) -> Roster:
    """Collective."""
    entries = allocate_on_host(team, ENTRY_BYTES)
    roster = Roster(team, entries)
    if device.type == "cuda":
        with torch.cuda.device(device):
            result = torch.cuda.cudart().cudaHostRegister(roster.status, ENTRY_BYTES, 0)
        torch.cuda.check_error(result)
        weakref.finalize(roster, _unregister, device, roster.status, entries).atexit = False
    return roster
