"""Describes where a group runs, as far as that decides which backend is fastest."""

import importlib.metadata
from typing import NamedTuple

import torch

from overlap.comm.team import Team
from overlap.comm.topology import places, shares_gpu
from overlap.libraries import cublasmp_version, dotted, nccl_version


class Rig(NamedTuple):
    device: str
    ranks: int
    hosts: int
    shared_gpu: bool

    def __str__(self) -> str:
        hosts = f" in {self.hosts} hosts" if self.hosts > 1 else ""
        return f"{self.ranks} ranks on {'shared ' * self.shared_gpu}{self.device}{hosts}"


class Machine(NamedTuple):
    rig: Rig
    versions: dict[str, str]


def library_versions() -> dict[str, str]:
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "none",
        "Triton": triton.version if triton else "none",
        "NCCL": dotted(nccl_version()),
        "cuBLASMp": dotted(cublasmp_version()),
    }


def rig_of_team(team: Team, device: torch.device) -> Rig:
    """Collective the first time."""
    ranks = places(team, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return Rig(name, team.size, len({place.host for place in ranks}), shares_gpu(ranks))


def versions_that_matter(device: torch.device) -> dict[str, str]:
    """Major and minor only: a patch release seldom changes a winner."""
    versions = library_versions() if device.type == "cuda" else {"torch": torch.__version__}
    return {name: ".".join(version.split(".")[:2]) for name, version in versions.items()}
