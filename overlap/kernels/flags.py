"""Takes flags and ends calls. csrc/ring/cuda_transport.cpp launches the two kernels."""

import triton
import triton.language as tl

from overlap import _C
from overlap.kernels import signals
from overlap.kernels.loader import Variant

STEPS = tl.constexpr(_C.MAX_RANKS)
CREDIT = tl.constexpr(_C.CREDIT)
POISON_BLOCK = tl.constexpr(1024)
ARRIVALS, CREDITS, FAULT, COUNTERS, PROGRESS, STATUS, CREDIT_ROUTES = (
    tl.constexpr(_C.CONTROL_OFFSETS[name])
    for name in ("arrival", "credit", "fault", "counters", "progress", "status", "credit_route")
)


@triton.jit
def words(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int32))


@triton.jit
def addresses(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def fault_of(control: tl.tensor) -> tl.tensor:
    """One answer for the whole block."""
    tl.debug_barrier()
    return tl.atomic_add(words(control + FAULT), 0, sem="relaxed")


@triton.jit
def clear(flags: tl.tensor, first: tl.tensor, last: tl.tensor) -> None:
    step = tl.arange(0, STEPS)
    tl.store(words(flags) + step, 0, (step >= first) & (step < last))


@triton.jit
def give_credits(control: tl.tensor, size: tl.tensor) -> None:
    step = tl.arange(0, STEPS)
    routes = words(tl.load(addresses(control + CREDIT_ROUTES) + step))
    signals.fence()
    tl.store(routes, CREDIT, (step > 0) & (step < size))


@triton.jit
def tell_host(control: tl.tensor, fault: tl.tensor) -> None:
    tl.store(words(tl.load(addresses(control + STATUS))), fault)


@triton.jit
def poison(output: tl.tensor, output_bytes: tl.tensor) -> None:
    """All bits set is NaN in every format."""
    for start in range(0, output_bytes, POISON_BLOCK):
        at = start + tl.arange(0, POISON_BLOCK)
        tl.store(output.to(tl.pointer_type(tl.int8)) + at, -1, at < output_bytes)


@triton.jit
def take(
    control: tl.tensor,
    size: tl.tensor,
    flags: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    expected: tl.tensor,
    late: tl.tensor,
    wrong: tl.tensor,
) -> None:
    signals.await_flags(control, size, flags, first, last, expected, late, wrong, FOR_TMA=False)
    clear(flags, first, last)


@triton.jit
def finish(control: tl.tensor, size: tl.tensor, output: tl.tensor, output_bytes: tl.tensor) -> None:
    fault = fault_of(control)
    if fault == 0:
        give_credits(control, size)
    else:
        tell_host(control, fault)
        poison(output, output_bytes)


def _one_warp(function: triton.JITFunction, types: str) -> Variant:
    return Variant(function, tuple(zip(function.arg_names, types.split(), strict=True)), warps=1)


TAKE = _one_warp(take, "i64 i32 i64 i32 i32 i32 i32 i32")
FINISH = _one_warp(finish, "i64 i32 i64 i64")
