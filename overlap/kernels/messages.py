"""What the fused kernel does before and after its GEMM: it sends, unloads, sums and ends the call.

No block waits for work that is fixed to a block that may not be resident. Such work goes by ticket.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from overlap.kernels import flags, signals
from overlap.kernels.flags import ARRIVALS, COUNTERS, CREDIT, CREDITS, PROGRESS, STEPS
from overlap.kernels.loader import Long

SEND_TICKETS, SUM_TICKETS, STARTED, MULTIPLIED, ENDED = (tl.constexpr(n) for n in range(5))
# For each thread: bytes that one round of a copy moves, and elements that one round sums.
COPY_BYTES, SUM_ELEMENTS = tl.constexpr(128), tl.constexpr(32)
SLOTS_IN_FLIGHT = tl.constexpr(4)


class Ends(NamedTuple):
    """This rank's end of the ring. With one rank, nothing but `size` is read."""

    size: int = 1
    rank: int = 0
    control: Long = 0
    inbox: Long = 0
    slot_bytes: Long = 0
    routes: Long = 0  # Of a table that has each step's destination.
    signature: int = 0
    no_arrival: int = 0
    no_credit: int = 0
    mismatch: int = 0
    announces: int = 0  # This launch's parts complete the messages.
    closes: int = 0  # This launch is the call's last.


class Outgoing(NamedTuple):
    """A part of every message. Each ticket copies one of its spans to every peer."""

    source: Long = 0
    stride: Long = 0  # From one receiver's bytes to the next one's.
    nbytes: Long = 0
    offset: Long = 0  # In the slot.
    span: Long = 0
    spans: int = 0


class Incoming(NamedTuple):
    """A part of every slot that is copied into a whole, where the ranks take `runs` turns."""

    whole: Long = 0
    whole_bytes: Long = 0  # The last ranks' runs may be cut short.
    own: Long = 0
    offset: Long = 0
    run_bytes: Long = 0
    span: Long = 0
    spans: int = 0  # In a run.
    runs: int = 0


class Sum(NamedTuple):
    """`own` plus the other slots, in FP32 and in the order of the steps, plus the bias."""

    out: Long = 0
    own: Long = 0
    bias: Long = 0
    elements: Long = 0
    span: Long = 0
    spans: int = 0
    cols: int = 1


@triton.jit
def count(ends: Ends, COUNTER: tl.constexpr, amount: tl.tensor) -> tl.tensor:
    """The counter's value before `amount` is added."""
    return tl.atomic_add(flags.words(ends.control + COUNTERS) + COUNTER, amount, sem="acq_rel")


@triton.jit
def ticket(ends: Ends, COUNTER: tl.constexpr) -> tl.tensor:
    return tl.atomic_add(flags.words(ends.control + COUNTERS) + COUNTER, 1, sem="relaxed")


@triton.jit
def await_arrivals(ends: Ends, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    words, late, wrong = ends.control + ARRIVALS, ends.no_arrival, ends.mismatch
    expected = ends.signature
    return signals.await_flags(
        ends.control, ends.size, words, first, last, expected, late, wrong, True
    )


@triton.jit
def await_credits(ends: Ends, wanted: tl.tensor) -> tl.tensor:
    words, late, last = ends.control + CREDITS, ends.no_credit, tl.where(wanted, ends.size, 0)
    return signals.await_flags(ends.control, ends.size, words, 1, last, CREDIT, late, late, True)


@triton.jit
def slot(ends: Ends, step: tl.tensor) -> tl.tensor:
    return ends.inbox + step * ends.slot_bytes


@triton.jit
def destination(ends: Ends, step: tl.tensor) -> tl.tensor:
    return tl.load(flags.addresses(ends.routes) + step)


@triton.jit
def elements_at(address: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), ALIGNMENT)


@triton.jit
def _read(
    address: tl.tensor,
    at: tl.tensor,
    wanted: tl.tensor,
    TYPE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    return tl.load(elements_at(address, TYPE, ALIGNMENT) + at, wanted, 0, cache_modifier=".cg")


@triton.jit
def _copy_as(
    ends: Ends,
    target: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    SENDS: tl.constexpr,
    TYPE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        inside = at < length
        if not SENDS:
            values = _read(source, at, inside, TYPE, ALIGNMENT)
            tl.store(elements_at(target, TYPE, ALIGNMENT) + at, values, inside)
        else:
            # A shard is read once for all peers.
            sharing = tl.where(stride == 0, ends.size - 1, 1)
            for first in range(1, ends.size, sharing):
                theirs = source + (ends.rank + ends.size - first) % ends.size * stride
                values = _read(theirs, at, inside, TYPE, ALIGNMENT)
                for step in range(first, first + sharing):
                    place = elements_at(destination(ends, step) + target, TYPE, ALIGNMENT)
                    tl.store(place + at, values, inside)


@triton.jit
def _copy(
    ends: Ends,
    target: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    nbytes: tl.tensor,
    SENDS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """With SENDS to every peer, and `target` is an offset in the slot."""
    length = tl.maximum(nbytes, 0).to(tl.int32)
    wide = tl.where((target | source | stride) % 16 == 0, length // 16, 0)
    _copy_as(ends, target, source, stride, wide * 2, SENDS, tl.int64, 16, 4 * WARPS * COPY_BYTES)
    target, source, rest = target + wide * 16, source + wide * 16, length - wide * 16
    _copy_as(ends, target, source, stride, rest, SENDS, tl.int8, 1, 256 * WARPS)


@triton.jit
def send(ends: Ends, first: Outgoing, second: Outgoing, WARPS: tl.constexpr) -> None:
    items = first.spans + second.spans
    item = items
    if items > 0:
        item = ticket(ends, SEND_TICKETS)
    # Credits stay set until the last item is announced, so only the holder of one may look.
    await_credits(ends, item < items)
    done = 0
    while item < items:
        span, part = item, first
        if span >= first.spans:
            span, part = span - first.spans, second
        start = span * part.span
        nbytes = tl.minimum(part.span, part.nbytes - start)
        _copy(ends, part.offset + start, part.source + start, part.stride, nbytes, True, WARPS)
        done += ends.announces
        item = ticket(ends, SEND_TICKETS)
    progress = ends.control + PROGRESS
    signals.announce(ends.control, ends.size, ends.signature, progress, done, items * WARPS)


@triton.jit
def unload(ends: Ends, first: Incoming, second: Incoming, WARPS: tl.constexpr) -> None:
    first_items = first.spans * first.runs
    per_step = first_items + second.spans * second.runs
    for item in range(tl.program_id(0), per_step * ends.size, tl.num_programs(0)):
        step, index, part = item // per_step, item % per_step, first
        if index >= first_items:
            index, part = index - first_items, second
        run, start = index // part.spans, index % part.spans * part.span
        source = tl.where(step == 0, part.own, slot(ends, step) + part.offset)
        source += await_arrivals(ends, tl.maximum(step, 1), step + 1)
        at = (run * ends.size + (ends.rank + step) % ends.size) * part.run_bytes + start
        nbytes = tl.minimum(tl.minimum(part.span, part.run_bytes - start), part.whole_bytes - at)
        _copy(ends, part.whole + at, source + run * part.run_bytes + start, 0, nbytes, False, WARPS)


@triton.jit
def add_up(
    ends: Ends, total: Sum, TYPE: tl.constexpr, WIDTH: tl.constexpr, WARPS: tl.constexpr
) -> None:
    """WIDTH divides `total.cols`. It is 1, or else every address is aligned for wide accesses."""
    BLOCK: tl.constexpr = 32 * WARPS * SUM_ELEMENTS
    ALIGNMENT: tl.constexpr = 16 if WIDTH > 1 else 1
    cols, size = total.cols // WIDTH * WIDTH, TYPE.primitive_bitwidth // 8
    item = ticket(ends, SUM_TICKETS)
    await_arrivals(ends, 1, ends.size)
    while item < total.spans:
        begin = item * total.span
        length = tl.minimum(total.span, total.elements - begin).to(tl.int32) // WIDTH * WIDTH
        first_col = (begin % cols).to(tl.int32) // WIDTH * WIDTH
        for start in range(0, length, BLOCK):
            at = start + tl.arange(0, BLOCK)
            result = tl.zeros((BLOCK,), tl.float32)
            for batch in range(0, ends.size, SLOTS_IN_FLIGHT):
                for index in tl.static_range(SLOTS_IN_FLIGHT):
                    step = batch + index
                    part = tl.where(step == 0, total.own, slot(ends, step)) + begin * size
                    wanted = at < tl.where(step < ends.size, length, 0)
                    result += _read(part, at, wanted, TYPE, ALIGNMENT).to(tl.float32)
            if total.bias != 0:
                bias = elements_at(total.bias, TYPE, ALIGNMENT) + (first_col + at) % cols
                result += tl.load(bias, at < length).to(tl.float32)
            tl.store(
                elements_at(total.out + begin * size, TYPE, ALIGNMENT) + at, result, at < length
            )
        item = ticket(ends, SUM_TICKETS)


@triton.jit
def end(ends: Ends, outputs: tl.tuple, output_bytes: tl.tuple) -> None:
    """The last block resets the counters, and either frees the slots or spoils the outputs."""
    tl.debug_barrier()
    if count(ends, ENDED, 1) == tl.num_programs(0) - 1:
        last = ends.closes * ends.size
        await_arrivals(ends, 1, last)
        fault = flags.fault_of(ends.control)
        flags.clear(ends.control + COUNTERS, 0, ENDED + 1)
        flags.clear(ends.control + PROGRESS, 0, (ends.closes | ends.announces) * STEPS)
        flags.clear(ends.control + ARRIVALS, 1, last)
        if fault == 0:
            flags.give_credits(ends.control, last)
        else:
            flags.tell_host(ends.control, fault)
            for index in tl.static_range(len(outputs)):
                flags.poison(outputs[index], output_bytes[index])
