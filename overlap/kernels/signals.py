"""The steps of the flag protocol that each warp takes alone. csrc/ring/control.h has the layout.

They are assembly because Triton's own loops and atomics bring barriers, and a barrier in a GEMM's
tile loop turns its pipelining off. Lane s of a warp looks after step s.
"""

import triton
import triton.language as tl

from overlap import _C


def _assembly(text: str, operands: str) -> tl.constexpr:
    """Fills in the operands, which follow the result, and the offsets in the control block."""
    numbers = {name: f"${number}" for number, name in enumerate(operands.split(), 1)}
    return tl.constexpr("{\n" + text.format(**numbers, **_C.CONTROL_OFFSETS) + "\n}")


_AWAIT = """
    .reg .pred p;
    .reg .b32 lane, seen, word, peer;
    .reg .b64 at, now, deadline;
    mov.u32 $0, 0;
    setp.ge.s32 p, {first}, {last};
    @p bra.uni DONE;
    mov.u32 lane, %laneid;
    setp.lt.s32 p, lane, {first};
    setp.ge.or.s32 p, lane, {last}, p;
    @p bra JOIN;
    mad.wide.u32 at, lane, 4, {flags};
    ld.acquire.sys.global.u32 seen, [at];
    setp.eq.u32 p, seen, {expected};
    @p bra JOIN;
    ld.relaxed.sys.global.u32 word, [{control}+{timeout_ms}];
    mov.u64 now, %globaltimer;
    mad.wide.u32 deadline, word, 1000000, now;
POLL:
    ld.relaxed.sys.global.u32 word, [{control}+{fault}];
    ld.acquire.sys.global.u32 seen, [at];
    setp.eq.u32 p, seen, {expected};
    setp.ne.or.u32 p, word, 0, p;
    @p bra JOIN;
    mov.u64 now, %globaltimer;
    setp.eq.u32 p, seen, 0;
    selp.b32 word, {late}, {wrong}, p;
    setp.le.and.u64 p, now, deadline, p;
    @p bra POLL;
    or.b32 word, word, lane;
    mov.u32 peer, 0;
REPORT:
    mad.wide.u32 at, peer, 8, {control};
    ld.global.u64 at, [at+{fault_route}];
    st.relaxed.sys.global.u32 [at], word;
    add.u32 peer, peer, 1;
    setp.lt.s32 p, peer, {size};
    @p bra REPORT;
    fence.acq_rel.sys;
JOIN:
    bar.warp.sync -1;
    PROXY_FENCE
DONE:"""
_AWAIT_OPERANDS = "control size flags first last expected late wrong"
_AWAIT_PLAIN = _assembly(_AWAIT.replace("PROXY_FENCE", ""), _AWAIT_OPERANDS)
_AWAIT_TMA = _assembly(_AWAIT.replace("PROXY_FENCE", "fence.proxy.async.global;"), _AWAIT_OPERANDS)

_DRAIN = "cp.async.bulk.wait_group 0; fence.proxy.async.global;"
_DRAIN_ALONE = tl.constexpr(_DRAIN + " mov.u32 $0, 0;")

# Only the last warp pays for a fence that peers see; it covers what the others released to it.
# A credit is cleared before the arrival is set, since the receiver may answer with the next one.
_ANNOUNCE = _assembly(
    """
    .reg .pred p;
    .reg .b32 lane, sum;
    .reg .b64 at, route;
    mov.u32 $0, 0;
    setp.eq.s32 p, {amount}, 0;
    @p bra.uni DONE;
    DRAIN
    bar.warp.sync -1;
    mov.u32 lane, %laneid;
    mov.u32 sum, 0;
    setp.eq.u32 p, lane, 0;
    @p atom.acq_rel.gpu.global.add.u32 sum, [{counter}], {amount};
    shfl.sync.idx.b32 sum, sum, 0, 31, -1;
    add.u32 sum, sum, {amount};
    setp.ne.u32 p, sum, {total};
    @p bra.uni DONE;
    bar.warp.sync -1;
    setp.ne.u32 p, lane, 0;
    setp.lt.and.s32 p, lane, {size}, p;
    mad.wide.u32 at, lane, 8, {control};
    @p ld.global.u64 route, [at+{arrival_route}];
    mad.wide.u32 at, lane, 4, {control};
    @p st.relaxed.sys.global.u32 [at+{credit}], 0;
    @p st.release.sys.global.u32 [route], {signature};
DONE:""".replace("DRAIN", _DRAIN),
    "control size signature counter amount total",
)


@triton.jit
def await_flags(
    control: tl.tensor,
    size: tl.tensor,
    flags: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    expected: tl.tensor,
    late: tl.tensor,
    wrong: tl.tensor,
    FOR_TMA: tl.constexpr,
) -> tl.tensor:
    """Waits until flags [first, last) hold `expected`, or until there is a fault.

    A flag that is late or holds another value is a fault, which every rank is told. The result is
    zero: a load that adds it to its address stays behind the wait.
    """
    assembly: tl.constexpr = _AWAIT_TMA if FOR_TMA else _AWAIT_PLAIN
    operands = [control, size, flags, first, last, expected, late, wrong]
    return tl.inline_asm_elementwise(assembly, "=&r,l,r,l,r,r,r,r,r", operands, tl.int32, False, 1)


@triton.jit
def announce(
    control: tl.tensor,
    size: tl.tensor,
    signature: tl.tensor,
    counter: tl.tensor,
    amount: tl.tensor,
    total: tl.tensor,
) -> None:
    """Adds `amount` once this warp's stores are done. Reaching `total` sends every message."""
    operands = [control, size, signature, counter, amount, total]
    tl.inline_asm_elementwise(_ANNOUNCE, "=&r,l,r,r,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def drain() -> None:
    """Waits for this warp's TMA stores."""
    tl.inline_asm_elementwise(_DRAIN_ALONE, "=r", [], tl.int32, False, 1)


@triton.jit
def fence() -> None:
    tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
