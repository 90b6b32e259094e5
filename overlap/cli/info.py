"""Print versions, topology, and which backends can run here."""

import argparse
import importlib.metadata
import platform

import torch

import overlap
from overlap.backends.choice import TYPES, refusal
from overlap.cli.common import Report, rig_of
from overlap.comm.team import team_of
from overlap.comm.topology import places
from overlap.hardware import hardware_of
from overlap.libraries import cublasmp_version, dotted, nccl_version
from overlap.workers import joined


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def versions() -> dict[str, str]:
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "overlap": overlap.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "none",
        "Triton": triton.version if triton else "none",
        "NCCL": dotted(nccl_version()),
        "cuBLASMp": dotted(cublasmp_version()),
    }


def run(arguments: argparse.Namespace) -> Report:
    with joined(arguments.device) as world:
        team, device, rig = team_of(None), world.device, rig_of(world)
        ranks = [
            f"{place.host}, GPU {place.gpu_index} ({place.gpu})" if place.gpu else place.host
            for place in places(team, device)
        ]
        refusals = {name: refusal(team, device, name) for name in TYPES}
    hardware, on_gpu = hardware_of(device), device.type == "cuda"
    native = {"FP8": on_gpu and hardware.fp8, "MXFP8": on_gpu and hardware.block_scales}
    formats = {name: "native" if has else "emulated" for name, has in native.items()}
    backends = {name: f"no: {why}" if why else "available" for name, why in refusals.items()}
    sections = {
        "versions": versions(),
        "topology": {"rig": rig, **{f"rank {rank}": place for rank, place in enumerate(ranks)}},
        "backends": backends,
        "formats": formats,
    }
    for title, facts in sections.items() if world.rank == 0 else ():
        print(
            title.capitalize(), *(f"  {name:<9} {fact}" for name, fact in facts.items()), sep="\n"
        )
    return {"ok": True, **sections}
