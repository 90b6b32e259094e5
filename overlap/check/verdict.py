"""Judges a result against float64, with a bound derived from the roundings on its way."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.formats import as_bytes

# Relative to the sum of the products' magnitudes. FP8 tensor cores keep about 14 bits between the
# instructions that they accumulate; with fast accumulation that error builds up along all of k.
FP32_ACCUMULATION = 2**-21
FP8_ACCUMULATION = 2**-13
FAST_FP8_ACCUMULATION = 2**-11
TF32_OPERANDS = 2**-11


class Mismatch(Exception):
    """A result is wrong."""


class Expected(NamedTuple):
    value: Tensor
    rounded_terms: Tensor  # The magnitudes of what may be rounded before the result is.
    products: Tensor  # |a| @ |b|


def _check_form(what: str, result: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
    if result.shape != shape or result.dtype != dtype:
        raise Mismatch(
            f"{what} is {result.dtype} {tuple(result.shape)}, not {dtype} {tuple(shape)}"
        )


def expect_close(
    what: str, result: Tensor, expected: Expected, dtype: torch.dtype, accumulation: float
) -> None:
    """`dtype` is the type that the result was rounded to; it may have been decoded since."""
    _check_form(what, result, expected.value.shape, dtype if dtype.itemsize > 1 else result.dtype)
    error = result.double() - expected.value
    off, size, terms, products = torch.stack([each.norm() for each in (error, *expected)]).tolist()
    info = torch.finfo(dtype)
    # A partial is rounded once when stored, and a collective may round the running sum again.
    bound = info.eps / 2 * (size + 2 * terms) + accumulation * products
    bound += info.tiny * info.eps * math.sqrt(result.numel())
    if not off <= bound:
        scale = size or 1.0
        raise Mismatch(
            f"{what} has a relative error of {off / scale:.3g}, over {bound / scale:.3g}"
        )


def expect_equal(what: str, result: Tensor, expected: Tensor) -> None:
    """One-byte types are compared bit for bit."""
    _check_form(what, result, expected.shape, expected.dtype)
    wrong = as_bytes(result) != as_bytes(expected)
    if count := int(wrong.sum()):
        at = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{what} differs in {count} of {result.numel()} elements, first at {at}: "
            f"{as_bytes(result)[at].item()}, not {as_bytes(expected)[at].item()}"
        )
