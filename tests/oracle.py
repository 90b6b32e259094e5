"""FP8, E8M0 and MXFP8 from their definitions, in exact arithmetic and apart from overlap."""

import bisect
import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property


@dataclass(frozen=True)
class Minifloat:
    exponent_bits: int
    has_infinity: bool

    def decode(self, code):
        fraction_bits = 7 - self.exponent_bits
        sign = -1.0 if code & 0x80 else 1.0
        exponent, fraction = divmod(code & 0x7F, 2**fraction_bits)
        if self.has_infinity and exponent == 2**self.exponent_bits - 1:
            return math.nan if fraction else sign * math.inf
        if code & 0x7F == 0x7F:
            return math.nan
        significand = (exponent > 0) + fraction / 2**fraction_bits
        return sign * math.ldexp(significand, max(exponent, 1) - 2 ** (self.exponent_bits - 1) + 1)

    @cached_property
    def magnitudes(self):
        return [value for value in map(self.decode, range(128)) if math.isfinite(value)]

    @property
    def largest(self):
        return self.magnitudes[-1]

    def encode(self, value):
        """To nearest, ties to the even code. Finite values saturate; the others become NaN."""
        if not math.isfinite(value):
            return 0x7F
        magnitude = min(abs(value), self.largest)
        above = bisect.bisect_left(self.magnitudes, magnitude)
        near = {max(above - 1, 0), above}
        code = min(near, key=lambda code: (abs(self.magnitudes[code] - magnitude), code % 2))
        return code | (0x80 if math.copysign(1, value) < 0 else 0)


E4M3, E5M2 = Minifloat(4, has_infinity=False), Minifloat(5, has_infinity=True)


def decode_scale(code):
    return math.nan if code == 255 else math.ldexp(1, code - 127)


def encode_block(values, element, rounding):
    """The scale's code and the elements' codes."""
    if not all(map(math.isfinite, values)):
        return 255, [0x7F] * len(values)
    amax = Fraction(max(map(abs, values)))
    if rounding == "ceil":  # The smallest scale at which nothing is clipped.
        fits = (c for c in range(255) if amax <= Fraction(element.largest * decode_scale(c)))
    else:  # The scale that puts amax into the format's top binade.
        top = 2 ** math.ceil(math.log2(element.largest))
        fits = (c for c in range(255) if amax < Fraction(top * decode_scale(c)))
    code = next(fits)
    return code, [element.encode(value / decode_scale(code)) for value in values]


def swizzled_offset(row, block, blocks):
    tile = row // 128 * math.ceil(blocks / 4) + block // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4
