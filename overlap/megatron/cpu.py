"""Megatron-Core without a GPU, for trials and tests."""

from contextlib import nullcontext

import torch
from megatron.core import tensor_parallel


def allow_cpu() -> None:
    """Patches the places where a model with `use_cpu_initialization` still wants CUDA.

    Dropout then draws from the CPU's one generator, and nothing is compiled. The patches last as
    long as the process.
    """
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]
    torch.cuda.current_stream = torch.cpu.current_stream  # type: ignore[assignment]
    torch.compiler.set_stance("force_eager")
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: nullcontext()
