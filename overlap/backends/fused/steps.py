"""What the fused kernels can be asked to do, and how much of the GPU they may take."""

import os
from typing import NamedTuple

import torch

from overlap.matmul.operand import Operand
from overlap.plan.matrix import Matrix

SM_PERCENT = "OVERLAP_SM_PERCENT"
WAITING_BLOCKS = 16  # Of all the ranks that share a GPU.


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
    """How much of the GPU the kernels, which may wait, can fill."""

    sms: int
    relay_blocks: int
    packs: bool = True  # Several blocks of the GEMM may be counted on to share an SM.


def room_on(device: torch.device, sharers: int, leave_for_copies: bool) -> Room:
    percent = os.environ.get(SM_PERCENT)
    if percent is None and sharers > 1:
        # Waiting blocks spread over the GPU, and would starve the cuBLAS kernel of a late rank.
        blocks = max(1, WAITING_BLOCKS // sharers)
        return Room(blocks, blocks, packs=False)
    if percent is not None and not (percent.isdecimal() and 0 < int(percent) <= 100):
        raise ValueError(f"{SM_PERCENT} is {percent!r}: set it to an integer from 1 to 100")
    # MPS reports only a client's own share of the SMs.
    visible = torch.cuda.get_device_properties(device).multi_processor_count
    sms = max(1, visible * int(percent or 100) // 100)
    if sharers == 1:
        return Room(sms, sms, packs=sms == visible)
    half = max(1, sms // 2)
    # On a shared GPU, copies are kernels.
    return Room(half, half, packs=False) if leave_for_copies else Room(sms, half)
