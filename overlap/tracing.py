"""What watches a call: a tracer, which has to see it as a torch operator, or the profiler."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.nn import Parameter


def is_traced(tensors: Sequence[Tensor]) -> bool:
    """Under torch.compile, in a mode such as selective checkpointing, or with a tensor subclass.

    Other calls skip the dispatcher, which costs as much as a small product.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return any(type(tensor) not in (Tensor, Parameter) for tensor in tensors)


def named_range(name: str) -> AbstractContextManager[object]:
    """For torch's profiler. A tracer sees an operator, which has a range of its own."""
    wanted = profiler._is_profiler_enabled and not is_traced(())
    return profiler.record_function(name) if wanted else nullcontext()
