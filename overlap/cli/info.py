"""Print versions, topology, which backends can run here, and the tuning profile's state."""

import argparse
import platform

import overlap
from overlap.backends.choice import TYPES, refusal
from overlap.backends.tuning.file import profile_path
from overlap.backends.tuning.machine import library_versions
from overlap.backends.tuning.profile import agreed_profile
from overlap.cli.common import Report, rig_of
from overlap.comm.team import team_of
from overlap.comm.topology import memory_kind, places
from overlap.hardware import hardware_of
from overlap.libraries import installed_wheels, wheel_mix
from overlap.workers import joined


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def versions() -> dict[str, str]:
    ours = {"overlap": overlap.__version__, "Python": platform.python_version()}
    return ours | library_versions()


def run(arguments: argparse.Namespace) -> Report:
    with joined(arguments.device) as world:
        team, device, rig = team_of(None), world.device, rig_of(world)
        ranks = [
            f"{place.host}, GPU {place.gpu_index} ({place.gpu})" if place.gpu else place.host
            for place in places(team, device)
        ]
        refusals = {name: refusal(team, device, name) for name in TYPES}
        profile = agreed_profile(team, device)
    hardware, on_gpu = hardware_of(device), device.type == "cuda"
    native = {"FP8": on_gpu and hardware.fp8, "MXFP8": on_gpu and hardware.block_scales}
    formats = {name: "native" if has else "emulated" for name, has in native.items()}
    backends = {name: f"no: {why}" if why else "available" for name, why in refusals.items()}
    sections = {
        "versions": versions(),
        "wheels": {"CUDA": wheel_mix(installed_wheels()) or "all of one major version"},
        "topology": {
            "rig": rig,
            "memory": memory_kind(device),
            **{f"rank {rank}": place for rank, place in enumerate(ranks)},
        },
        "backends": backends,
        "formats": formats,
        "profile": {
            "path": str(profile_path() or "none"),
            "state": f"{'in use' if profile.winners else 'not used'}: {profile.state}",
        },
    }
    for title, facts in sections.items() if world.rank == 0 else ():
        print(
            title.capitalize(), *(f"  {name:<9} {fact}" for name, fact in facts.items()), sep="\n"
        )
    return {"ok": True, **sections}
