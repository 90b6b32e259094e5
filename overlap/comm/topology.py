"""Where a team's ranks are, and whether they can map each other's memory."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch._C._distributed_c10d import _SymmetricMemory

from overlap import _C
from overlap.comm.team import Team
from overlap.hardware import Hardware, hardware_of

SHARED_GPU_REMEDY = "give each rank its own GPU, or start the ranks with launch/share-gpu"
HOST, CUDA, NVSHMEM = "host", "CUDA", "NVSHMEM"


class Place(NamedTuple):
    """What one rank knows about itself."""

    host: str
    system: str  # Equal where processes can open each other's files through /proc.
    hardware: Sequence[bool]  # The fields of a Hardware.
    gpu: str | None = None
    gpu_index: int | None = None
    reachable_gpus: Sequence[str] = ()
    may_map_shared_gpu: bool = False
    memory: str = HOST


def memory_kind(device: torch.device) -> str:
    """On a GPU, the backend of torch's symmetric memory, of which a process has one."""
    return _SymmetricMemory.get_backend(device) or "none" if device.type == "cuda" else HOST


def _here(device: torch.device) -> Place:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    # Ranks that NCCL is told to see as apart are apart for us too.
    host, hardware = os.environ.get("NCCL_HOSTID") or socket.gethostname(), hardware_of(device)
    system = f"{host} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    if device.type != "cuda":
        return Place(host, system, hardware, memory=memory_kind(device))
    count, index = torch.cuda.device_count(), device.index
    gpus = [str(torch.cuda.get_device_properties(each).uuid) for each in range(count)]
    reachable = [
        gpu
        for peer, gpu in enumerate(gpus)
        if peer == index or torch.cuda.can_device_access_peer(index, peer)
    ]
    allowed = os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1"
    return Place(
        host, system, hardware, gpus[index], index, reachable, allowed, memory_kind(device)
    )


def places(team: Team, device: torch.device) -> list[Place]:
    """Collective the first time."""

    def ask() -> list[Place]:
        return [Place(*each) for each in team.exchange(f"locating {device.type}", _here(device))]

    return team.once(("places", device), ask)


def shares_gpu(ranks: list[Place]) -> bool:
    gpus = [place.gpu for place in ranks if place.gpu]
    return len(set(gpus)) < len(gpus)


def common_hardware(ranks: list[Place]) -> Hardware:
    """What every rank can do. That depends on its CUDA version as well as on its GPU."""
    return Hardware(*map(all, zip(*(place.hardware for place in ranks), strict=True)))


def mapping_refusal(ranks: list[Place]) -> str | None:
    """Why these ranks cannot write to each other's memory."""
    if len(ranks) > _C.MAX_RANKS:
        return f"it takes up to {_C.MAX_RANKS} ranks, and the group has {len(ranks)}"
    if len({place.system for place in ranks}) > 1:
        hosts = ", ".join(sorted({place.host for place in ranks}))
        return f"its ranks must share one host, container and user; these are on {hosts}"
    for rank, place in enumerate(ranks):
        for peer, other in enumerate(ranks):
            if other.gpu and other.gpu not in place.reachable_gpus:
                return (
                    f"group rank {rank} has no peer access to the GPU of group rank {peer}. "
                    "CUDA_VISIBLE_DEVICES must list all of the group's GPUs"
                )
    if (kinds := {place.memory for place in ranks}) not in ({HOST}, {CUDA}, {NVSHMEM}):
        return (
            f"torch's symmetric memory must have the backend {CUDA} on all ranks, or {NVSHMEM} on "
            f"all; they have {', '.join(sorted(kinds))}"
        )
    indices = [place.gpu_index for place in ranks if place.gpu]
    if len(set(indices)) < len(indices) and not all(place.may_map_shared_gpu for place in ranks):
        return f"several ranks use one GPU index: {SHARED_GPU_REMEDY}"
    return None
