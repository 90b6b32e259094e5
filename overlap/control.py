"""Looking into and managing a group's state."""

import math
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup

from overlap.arguments import check_product, listed_operands
from overlap.autograd.dispatch import autocast
from overlap.backends.choice import Explanation, explanation
from overlap.collective import Collective
from overlap.comm.heap import provide_for_subgroup
from overlap.comm.team import team_of
from overlap.comm.topology import NVSHMEM, memory_kind
from overlap.hardware import hardware_of
from overlap.matmul.operand import Input
from overlap.matmul.route import choose_route
from overlap.ops import all_gather_gemm, gemm_all_reduce, gemm_reduce_scatter
from overlap.options import CublasMp, Options, Scaling, Torch, backend_options
from overlap.request import ALL_GATHER, COLLECTIVES, LOCAL, Operands, Request


def explain(
    operation: object,
    a: Input,
    b: Input | Sequence[Input],
    *,
    group: ProcessGroup | None = None,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
    bias: object = None,
    out_dtype: torch.dtype | None = None,
    dim: int = 0,
    return_gathered: bool = False,
) -> Explanation:
    """What `operation`, one of the four functions or its name, would do with these arguments.

    Every rank of the group must call it, since it may have to ask where the others are.
    """
    name = getattr(operation, "__name__", operation)
    if not isinstance(name, str) or name not in (*COLLECTIVES, LOCAL):
        raise ValueError(f"unknown operation {name!r}: choose from {', '.join(COLLECTIVES)}, gemm")
    request = Request(name, group, backend, scaling, out_dtype, dim)
    given = listed_operands(a, b, bias) if name == ALL_GATHER else Operands(a, [b], [bias])
    operands = autocast(request, given)
    if name == LOCAL:
        product = check_product(operands.a, operands.weights, scaling)
        rows, hardware = math.prod(product.a.shape[:-1]), hardware_of(product.device)
        route = choose_route(product.recipe, hardware, rows, product.k, product.widths)
        return Explanation("local", str(route), route.is_emulated_on(product.device), {})
    call = Collective(request, operands)
    return explanation(call.team, call.product.device, call.problem, call.named)


def reserve(
    rows: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    group: ProcessGroup | None = None,
    backend: str | Options = "ring",
    device: torch.device | str | None = None,
) -> None:
    """Sizes the workspace for calls whose whole gathered input, or whole sum, is `rows` × `width`.

    Collective; on NVSHMEM's memory over the world, each rank with its own group. `device` defaults
    to the current GPU, or to the CPU if there is none.
    """
    for name, size in (("rows", rows), ("width", width)):
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"{name} is {size!r}: pass an integer that is not negative")
    team = team_of(group)
    device = torch.empty(
        0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")
    ).device
    ranks, shard_rows, narrow = team.size, -(-rows // team.size), 16
    if memory_kind(device) == NVSHMEM and not isinstance(
        backend_options(backend), CublasMp | Torch
    ):
        # A workspace grows by half at least, and comes with flags.
        nbytes = ranks * (shard_rows * width * dtype.itemsize * 3 // 2 + 2**12)
        provide_for_subgroup(team, device, nbytes if ranks > 1 else 0)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    all_gather_gemm(zeros(shard_rows, width), zeros(width, narrow), group=group, backend=backend)
    a, b = zeros(shard_rows * ranks, narrow), zeros(narrow, width)
    for reduction in (gemm_reduce_scatter, gemm_all_reduce):
        reduction(a, b, group=group, backend=backend)


def configure(group: ProcessGroup | None = None, *, timeout: float | timedelta) -> None:
    """Sets how long this rank waits for a peer, in seconds. The default is the group's timeout."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float):
        raise TypeError(f"timeout is {timeout!r}: pass seconds or a timedelta")
    if not 0 < seconds < math.inf:
        raise ValueError(f"timeout is {timeout!r}: it must be positive and finite")
    team = team_of(group)
    team.timeout = seconds
    for resource in team.resources:
        resource.set_timeout(seconds)


def synchronize(group: ProcessGroup | None = None) -> None:
    """Waits for this rank's calls on the group, and raises if any of them failed."""
    team = team_of(group)
    for resource in team.resources:
        resource.synchronize()
    team.raise_fault()


def close(group: ProcessGroup | None = None) -> None:
    """Frees the group's workspace and forgets its faults. Collective. Later calls start afresh."""
    team_of(group).close()
