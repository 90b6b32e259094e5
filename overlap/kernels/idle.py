"""A kernel that only takes time and room, for the checks to put in the way of a call."""

import torch
import triton
import triton.language as tl

from overlap import _C
from overlap.kernels import loader
from overlap.kernels.flags import words
from overlap.plan.matrix import ABSOLUTE


@triton.jit
def idle(nanoseconds: tl.tensor, release: tl.tensor) -> None:
    deadline = tl.extra.cuda.globaltimer() + nanoseconds
    released = 0
    while (released == 0) & (tl.extra.cuda.globaltimer() < deadline):
        released = tl.load(words(release), release != 0, 0, volatile=True)
    tl.store(words(release), -1, (release != 0) & (released == 0))


IDLE = loader.Variant(idle, (("nanoseconds", "i64"), ("release", "i64")), warps=1)


def idle_work(
    device: torch.device, seconds: float, release: int = 0, blocks: int = 1, shared_bytes: int = 0
) -> _C.Work:
    """It ends early once the word at `release` is set, and otherwise sets that to -1."""
    arguments = [_C.Address(ABSOLUTE, each) for each in (round(seconds * 1e9), release)]
    return _C.KernelWork(loader.load(device, IDLE, shared_bytes), (blocks, 1, 1), arguments, {})
