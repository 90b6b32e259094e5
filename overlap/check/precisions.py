"""Every combination of operand formats, by name."""

from typing import NamedTuple

import torch

from overlap.formats import E4M3, E5M2, Format
from overlap.options import FP8, MXFP8, Scaling

FORMATS = {
    "bf16": Format(torch.bfloat16),
    "fp16": Format(torch.float16),
    "fp32": Format(torch.float32),
    "e4m3": Format(E4M3, "fp8"),
    "e5m2": Format(E5M2, "fp8"),
    "mxe4m3": Format(E4M3, "mxfp8"),
    "mxe5m2": Format(E5M2, "mxfp8"),
}


class Precision(NamedTuple):
    """The formats in which the operands are passed, and the call's `scaling`."""

    a: Format
    b: Format
    scaling: Scaling | None = None

    @property
    def source(self) -> torch.dtype:
        return next((each.dtype for each in (self.a, self.b) if not each.scaling), torch.bfloat16)

    @property
    def quantised(self) -> bool:
        return bool(self.scaling or self.a.scaling or self.b.scaling)

    def beforehand(self, a: bool) -> "Precision":
        """With the weight, and perhaps `a`, quantised before the call and not by it."""
        if self.scaling is None:
            return self
        quantised = Format(self.scaling.dtype, self.scaling.name)
        return self._replace(a=quantised if a else self.a, b=quantised)


def _pair(a: str, b: str, scaling: Scaling | None = None) -> Precision:
    return Precision(FORMATS[a], FORMATS[b], scaling)


_PAIRS = [
    *((a, b) for a in ("e4m3", "e5m2") for b in ("e4m3", "e5m2")),
    *((a, b) for a in ("mxe4m3", "mxe5m2") for b in ("mxe4m3", "mxe5m2")),
    *((plain, fp8) for plain in ("bf16", "fp16") for fp8 in ("e4m3", "e5m2", "mxe4m3")),
    *((fp8, plain) for plain in ("bf16", "fp16") for fp8 in ("e4m3", "e5m2", "mxe4m3")),
    ("fp32", "e4m3"),
]

PRECISIONS = {
    **{name: _pair(name, name) for name in ("bf16", "fp16", "fp32")},
    "fp8": _pair("bf16", "bf16", FP8()),
    "fp8_fast": _pair("fp16", "fp16", FP8(fast_accum=True)),
    "mxfp8": _pair("bf16", "bf16", MXFP8()),
    "mxfp8_floor": _pair("fp32", "fp32", MXFP8(rounding="floor")),
    "mxfp8_rebase": _pair("bf16", "bf16", MXFP8(rebase=True)),
    **{f"{a}_{b}": _pair(a, b) for a, b in _PAIRS},
}
