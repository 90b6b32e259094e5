"""The number formats that operands and results may have."""

from typing import NamedTuple

import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
E8M0 = torch.float8_e8m0fnu

PLAIN_TYPES = (torch.bfloat16, torch.float16, torch.float32)
LARGEST = {E4M3: 448.0, E5M2: 57344.0}
LARGEST_EXPONENT = {E4M3: 8, E5M2: 15}

# Elements that share an MXFP8 scale.
BLOCK = 32
# Swizzled scales come in tiles of 128 rows by 4 blocks, which cover 128 by 128 elements.
SCALE_TILE = 128


class Format(NamedTuple):
    dtype: torch.dtype
    scaling: str | None = None


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_fp8(dtype: object) -> None:
    if dtype not in (E4M3, E5M2):
        raise TypeError(f"dtype is {dtype}: quantised data is {E4M3} or {E5M2}")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Most of torch's operations lack the one-byte floating-point types."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
