"""What the fused kernels can be asked to do, and how much of the GPU they may take."""

import os
from typing import NamedTuple

import torch

from overlap.matmul.operand import Operand
from overlap.plan.matrix import Matrix


class Send(NamedTuple):
    """`rows` go to a peer's slot. With `scatters`, they are rank 0's and the next ranks' follow."""

    rows: Matrix
    offset: int = 0
    scatters: bool = False


class Gemm(NamedTuple):
    """As fused.Product describes. `out` is one run of the result."""

    gathers: bool
    a: Operand[Matrix]
    b: Operand[Matrix]
    out: Matrix
    runs: int
    bias: Matrix | None = None
    scales_offset: int = 0
    direct: bool = False  # The chunks of a scatter go straight to the peers.


class Total(NamedTuple):
    out: Matrix
    own: Matrix
    bias: Matrix | None = None


class Room(NamedTuple):
    """How much of the GPU a kernel that waits may fill."""

    sms: int
    packs: bool = True  # Several blocks may be counted on to share an SM.


def room_on(device: torch.device, sharers: int, leave_for_copies: bool) -> Room:
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    if sharers == 1:
        return Room(sms)
    # MPS reports only a client's own share of the SMs.
    percent = float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
    apart = percent * sharers <= 100
    sms = sms if apart else int(sms * 100 / (percent * sharers))
    # On a shared GPU, copies are kernels.
    return Room(max(1, sms // 2), False) if leave_for_copies else Room(max(1, sms), apart)
