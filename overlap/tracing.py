"""Whether something has to see a call as a torch operator."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter


def is_traced(tensors: Sequence[Tensor]) -> bool:
    """Under torch.compile, in a mode such as selective checkpointing, or with a tensor subclass.

    Other calls skip the dispatcher, which costs as much as a small product.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return any(type(tensor) not in (Tensor, Parameter) for tensor in tensors)
