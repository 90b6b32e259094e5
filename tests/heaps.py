"""Runs a module on NVSHMEM's memory: `python -m tests.heaps MODULE [ARGUMENT ...]`.

Without a GPU, the heap's blocks are shared host memory, and all else is as it would be.
"""

import runpy
import sys

import torch
from torch.distributed import _symmetric_memory

from overlap.comm import heap, memory, topology

BLOCKS = []


def host_block(world, device, nbytes):
    assert world.size == torch.distributed.get_world_size()
    BLOCKS.append(memory.allocate_on_host(world, nbytes))
    return BLOCKS[-1].addresses


if __name__ == "__main__":
    if torch.cuda.is_available():
        _symmetric_memory.set_backend(topology.NVSHMEM)
    else:
        topology.HOST, heap._new_block = topology.NVSHMEM, host_block
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__")
