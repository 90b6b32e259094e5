"""The GPU side of the flag protocol. csrc/ring/cuda_transport.cpp launches these two kernels."""

import triton
import triton.language as tl

from overlap import _C
from overlap.kernels.loader import Variant

STEPS = tl.constexpr(_C.MAX_RANKS)
POISON_BLOCK = tl.constexpr(1024)


@triton.jit
def _acquire(words: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "ld.acquire.sys.global.u32 $0, [$1];", "=r,l", [words], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _nanoseconds() -> tl.tensor:
    return tl.inline_asm_elementwise(
        "mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1
    )


@triton.jit
def _fence() -> None:
    tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _post(routes: tl.tensor, mask: tl.tensor, value: tl.tensor) -> None:
    words = tl.load(routes + tl.arange(0, STEPS)).to(tl.pointer_type(tl.int32))
    tl.store(words, value, mask)
    _fence()


@triton.jit
def take(
    flags: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    expected: tl.tensor,
    late: tl.tensor,
    wrong: tl.tensor,
    timeout_ms: tl.tensor,
    fault: tl.tensor,
    fault_routes: tl.tensor,
    size: tl.tensor,
) -> None:
    step = tl.arange(0, STEPS)
    watched = (step >= first) & (step < last)
    deadline = _nanoseconds() + tl.load(timeout_ms).to(tl.int64) * 1_000_000
    seen = tl.zeros((STEPS,), tl.int32)
    known_fault = tl.zeros((STEPS,), tl.int32)
    outcome = 1  # 0: all are in; 1: keep waiting; 2: give up.
    while outcome == 1:
        seen = tl.where(watched, _acquire(flags + step), expected)
        known_fault = _acquire(fault + step * 0)
        hopeless = (seen != 0) | (known_fault != 0) | (_nanoseconds() > deadline)
        outcome = tl.max(tl.where(seen == expected, 0, tl.where(hopeless, 2, 1)))
    if outcome == 0:
        tl.store(flags + step, 0, watched)
    elif tl.max(known_fault) == 0:
        first_wrong = tl.min(tl.where((seen != 0) & (seen != expected), step, STEPS))
        first_late = tl.min(tl.where(seen == 0, step, STEPS))
        word = tl.where(first_wrong < STEPS, wrong | first_wrong, late | first_late)
        _post(fault_routes, step < size, word)


@triton.jit
def finish(
    output: tl.tensor,
    output_bytes: tl.tensor,
    fault: tl.tensor,
    status: tl.tensor,
    credit_routes: tl.tensor,
    size: tl.tensor,
    credit: tl.tensor,
) -> None:
    step = tl.arange(0, STEPS)
    word = tl.max(_acquire(fault + step * 0))
    if word == 0:
        _post(credit_routes, (step > 0) & (step < size), credit)
    else:
        tl.store(status, word)
        for start in range(0, output_bytes, POISON_BLOCK):
            at = start + tl.arange(0, POISON_BLOCK)
            tl.store(output + at, -1, at < output_bytes)


def _one_warp(function: triton.JITFunction, types: str) -> Variant:
    return Variant(function, tuple(zip(function.arg_names, types.split(), strict=True)), warps=1)


TAKE = _one_warp(take, "*i32 i32 i32 i32 i32 i32 *u32 *i32 *i64 i32")
FINISH = _one_warp(finish, "*i8 i64 *i32 *i32 *i64 i32 i32")
