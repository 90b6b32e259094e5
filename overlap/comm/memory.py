"""Buffers that every rank of a team can write to. Allocation fails on all ranks or on none."""

import ctypes
import mmap
import os
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import (
    _register_process_group,
    _SymmetricMemory,
    _unregister_process_group,
)

from overlap.comm.team import Team
from overlap.errors import PeerError, WorkspaceError

_MFD_CLOEXEC = 1
_HEADROOM = 2**23  # Drivers round up, and need some memory themselves.


class SharedBuffer(NamedTuple):
    addresses: list[int]  # Of each rank's buffer, as this process maps it.
    owner: object  # Dropping it unmaps them; no peer is involved.
    # Set where memory is reused instead, which is safe only once no peer can write to it.
    give_back: Callable[[], None] | None = None


def together[Value](team: Team, what: str, attempt: Callable[[], Value]) -> Value:
    """The result of `attempt`, if it succeeds on every rank."""
    results, failure = [], None
    try:
        results.append(attempt())
    except PeerError:
        raise
    except (OSError, RuntimeError, MemoryError) as error:
        failure = str(error).splitlines()[0]
    for rank, theirs in zip(team.ranks, team.exchange(what, failure), strict=True):
        if theirs:
            raise WorkspaceError(f"rank {rank} failed in {what}: {theirs}")
    return results[0]


def make_room(device: torch.device, nbytes: int) -> None:
    """Raises MemoryError if `nbytes` will not fit. Trying may kill the process, or hang a peer."""
    if device.type != "cuda":
        free = psutil.virtual_memory().available
    elif (free := torch.cuda.mem_get_info(device)[0]) < 2 * nbytes + _HEADROOM:
        torch.cuda.empty_cache()  # torch's cache may hold the memory that the driver needs.
        free = torch.cuda.mem_get_info(device)[0]
    if free < nbytes + _HEADROOM:
        raise MemoryError(f"out of memory, with {free} bytes free")


def _anonymous_file() -> int:
    # Pythons that are built for an old glibc, such as conda's, lack os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"overlap", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def allocate_on_host(team: Team, nbytes: int) -> SharedBuffer:
    # The file has no name: it cannot outlive its users, and only our own user can open it.
    with open(_anonymous_file(), "r+b") as file:
        os.fchmod(file.fileno(), 0o600)
        what = f"allocating {nbytes} bytes"
        together(team, what, lambda: make_room(torch.device("cpu"), team.size * nbytes))
        # Claim the pages now, since running out later would kill the process.
        together(team, what, lambda: os.posix_fallocate(file.fileno(), 0, nbytes))
        paths = team.exchange("sharing memory", f"/proc/{os.getpid()}/fd/{file.fileno()}")
        maps = together(team, "mapping memory", lambda: [_map(path, nbytes) for path in paths])
    return SharedBuffer([ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in maps], maps)


def _map(path: str, nbytes: int) -> mmap.mmap:
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), nbytes)


class _LockstepStore(dist.Store):
    """Carries torch's rendezvous over a team's own exchange.

    torch 2.11 numbers its keys with one counter per process. After a subgroup has had a rendezvous
    the counters differ, and the next one on a wider group would hang. Its traffic is a series of
    all-gathers, each a write to a key that ends in the rank and then reads, so we ignore the rest.
    """

    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team = team
        self._values: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self._values = self._team.exchange("mapping GPU memory", bytes(value).hex())

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[int(key.rpartition("/")[2])])

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass

    def add(self, key: str, value: int) -> int:
        """A barrier counts arrivals. Everyone has arrived once the exchange returns."""
        self._team.exchange("mapping GPU memory")
        return 0


def allocate_on_gpu(team: Team, device: torch.device, nbytes: int) -> SharedBuffer:
    def allocate_here() -> torch.Tensor:
        make_room(device, nbytes)
        return _SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)

    with torch.cuda.device(device):
        tensor = together(team, f"allocating {nbytes} bytes", allocate_here)
        store, name = _LockstepStore(team), dist.distributed_c10d.GroupName(uuid.uuid4().hex)
        group = dist.ProcessGroup(store, team.rank, team.size)
        _register_process_group(name, group)
        try:
            handle: Any = _SymmetricMemory.rendezvous(tensor, name)
        finally:
            _unregister_process_group(name)
    return SharedBuffer([base + handle.offset for base in handle.buffer_ptrs], (handle, tensor))
