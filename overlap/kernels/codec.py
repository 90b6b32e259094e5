"""FP8 elements and E8M0 scales inside kernels. Both are uint8 in memory."""

import torch
import triton
import triton.language as tl

from overlap import formats
from overlap.hardware import hardware_of

BLOCK = tl.constexpr(formats.BLOCK)
NAN_BITS = tl.constexpr(0x7FC00000)

# Triton's own cast yields 16-bit pairs. Where those are both packed and split into bytes, the ptxas
# 12.8 that Triton 3.6 ships reads them before they are written. Whole words avoid that.
_TO_FP8 = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
    cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}"""
_TO_E4M3 = tl.constexpr(_TO_FP8.replace("FORMAT", "e4m3"))
_TO_E5M2 = tl.constexpr(_TO_FP8.replace("FORMAT", "e5m2"))


def encoding(dtype: torch.dtype, device: torch.device) -> str | None:
    """What the functions below take as ENCODING; None for a type that Triton handles itself."""
    if dtype == formats.E4M3:
        return "e4m3" if hardware_of(device).casts_fp8 else "e4m3 in software"
    return "e5m2" if dtype == formats.E5M2 else None


@triton.jit
def widen(stored: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """To FP16, which holds every FP8 value."""
    if ENCODING == "e4m3":
        wide = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif ENCODING == "e5m2":
        wide = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        magnitude = stored.to(tl.uint16) & 0x7F
        bits = (
            tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | (stored >> 7).to(tl.uint16) << 15
        )
        wide = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return wide


@triton.jit
def narrow(value: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, and saturates. NaN stays NaN."""
    assembly: tl.constexpr = _TO_E5M2 if ENCODING == "e5m2" else _TO_E4M3
    return tl.inline_asm_elementwise(assembly, "=r,r,r,r,r", [value], tl.uint8, True, pack=4)


@triton.jit
def infinity_to_nan(value: tl.tensor, origin: tl.tensor) -> tl.tensor:
    """Or `narrow` would turn it into the largest finite value."""
    return tl.where(tl.abs(origin) == float("inf"), float("nan"), value)


@triton.jit
def scale_value(code: tl.tensor) -> tl.tensor:
    wide = code.to(tl.int32)
    bits = tl.where(wide == 0, 0x00400000, tl.where(wide == 255, NAN_BITS, wide << 23))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def swizzled_offset(row: tl.tensor, block: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Where the scale of (row, block) lies, in a matrix with `blocks` scales to a row."""
    tile = (row >> 7) * ((blocks + 3) >> 2) + (block >> 2)
    return tile * 512 + (row & 31) * 16 + ((row >> 5) & 3) * 4 + (block & 3)
