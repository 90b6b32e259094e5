"""Starts the process group under torchrun, mpirun or srun."""

import os
import re
import socket
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from overlap.errors import LibraryError

# Below the ports that Linux hands out by itself.
SLURM_PORTS = range(20000, 30000)


class _Seat(NamedTuple):
    rank: int
    size: int
    local_rank: int
    store: dist.Store | None = None  # None where torch finds it from the environment.


def launcher() -> str | None:
    """The innermost that started several ranks. A shell that srun started is not one of them."""
    if {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return "torchrun"
    # Of Open MPI, and of MPICH and its kin.
    if {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"} & os.environ.keys():
        return "mpirun"
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return "srun"
    return "torchrun" if "RANK" in os.environ else None  # torch will say what is missing.


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation, such as "gpu[07-09,12],big1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _under_torchrun(timeout: timedelta) -> _Seat:
    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    return _Seat(rank, size, int(os.environ.get("LOCAL_RANK", rank)))


def _under_mpirun(timeout: timedelta) -> _Seat:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise LibraryError(
            f"mpirun started this process, but mpi4py does not load ({error}): install it, or "
            "the extra [mpi]"
        ) from error
    world, host = MPI.COMM_WORLD, os.environ.get("MASTER_ADDR", socket.gethostname())
    store, address = None, None
    if world.rank == 0:
        port = int(os.environ.get("MASTER_PORT", 0))
        store = dist.TCPStore(host, port, world.size, True, timeout, wait_for_workers=False)
        address = (host, store.port)
    host, port = world.bcast(address)
    store = store or dist.TCPStore(host, port, world.size, False, timeout)
    return _Seat(world.rank, world.size, world.Split_type(MPI.COMM_TYPE_SHARED).rank, store)


def _under_srun(timeout: timedelta) -> _Seat:
    names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
    rank, size, local_rank, job, step = (int(os.environ[f"SLURM_{name}"]) for name in names)
    os.environ.setdefault("MASTER_ADDR", first_host(os.environ["SLURM_STEP_NODELIST"]))
    os.environ.setdefault("MASTER_PORT", str(SLURM_PORTS[(job * 37 + step) % len(SLURM_PORTS)]))
    return _Seat(rank, size, local_rank)


def _alone(timeout: timedelta) -> _Seat:
    return _Seat(0, 1, 0, dist.HashStore())


_SEATS = {"torchrun": _under_torchrun, "mpirun": _under_mpirun, "srun": _under_srun, None: _alone}


def local_device(kind: str | None, local_rank: int = 0) -> torch.device:
    if kind not in (None, "cpu", "cuda"):
        raise ValueError(f"device is {kind!r}: pass 'cuda' or 'cpu', and the rank picks its GPU")
    if kind == "cpu" or (kind is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but torch sees no GPU")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def init(device: str | None = None, timeout: float | timedelta | None = None) -> torch.device:
    """Starts the process group, and returns this rank's device, which it makes the current GPU.

    Without a launcher the group has one rank. If the group exists, this changes nothing.
    """
    if dist.is_initialized():
        on_gpu = device != "cpu" and torch.cuda.is_available()
        return local_device(device, torch.cuda.current_device() if on_gpu else 0)
    timeout = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    found = launcher()
    rank, size, local_rank, store = _SEATS[found](timeout or dist.constants.default_pg_timeout)
    chosen = local_device(device, local_rank)
    if found:  # Other libraries read these.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))
    backend = "cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    return chosen
