"""How much memory a training step holds, and how much a benchmark keeps cached."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from overlap.workers import World


def _storage(tensor: Tensor) -> tuple[int, int]:
    while inner := getattr(tensor, "__tensor_flatten__", None):  # Such as a DTensor.
        tensor = getattr(tensor, inner()[0][0])
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def saved_bytes(forward: Callable[[], object], parameters: Iterable[Tensor]) -> int:
    """What `forward` keeps for its backward pass, apart from the parameters."""
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    storages = set(map(_storage, saved)) - set(map(_storage, parameters))
    return sum(nbytes for _, nbytes in storages)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """Above what is held before the step. torch counts this only on a GPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def trim_cache(world: World) -> None:
    """Ranks that share a GPU cannot free each other's caches, where dead graphs' pools pile up."""
    if world.device.type == "cuda":
        share = torch.cuda.get_device_properties(world.device).total_memory / world.size
        if torch.cuda.memory_reserved(world.device) > share / 4:  # Refilling it is slow.
            torch.cuda.empty_cache()
        world.barrier()
