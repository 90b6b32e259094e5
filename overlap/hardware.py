"""What a device can do with FP8."""

from functools import cache
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    casts_fp8: bool  # Has instructions that convert to and from FP8.
    fp8: bool  # Multiplies FP8 with one scale per tensor.
    any_layout: bool  # Does so also where an operand is not contiguous along k.
    row_scales: bool  # Multiplies FP8 with one scale per row.
    block_scales: bool  # Multiplies MXFP8.


# The CPU plans as Hopper does, so that both round alike and CPU tests cover the same plans.
CPU = Hardware(casts_fp8=False, fp8=True, any_layout=False, row_scales=True, block_scales=False)


def gpu(capability: tuple[int, int], cuda: tuple[int, ...]) -> Hardware:
    return Hardware(
        casts_fp8=capability >= (8, 9),
        fp8=capability >= (8, 9),
        any_layout=capability[0] == 10,
        row_scales=capability == (9, 0) and cuda >= (12, 9),
        block_scales=capability >= (10, 0) and cuda >= (12, 8),
    )


@cache
def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return CPU
    cuda = tuple(map(int, str(torch.version.cuda).split(".")))
    return gpu(torch.cuda.get_device_capability(device), cuda)
