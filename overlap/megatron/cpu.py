"""Megatron-Core without a GPU, for trials and tests."""

from contextlib import nullcontext

import torch
from megatron.core import tensor_parallel


def allow_cpu() -> None:
    """Patches the two places where a model with `use_cpu_initialization` still wants CUDA.

    Dropout then draws from the CPU's one generator. The patches last as long as the process.
    """
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: nullcontext()
