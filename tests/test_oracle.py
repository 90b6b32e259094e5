"""Pins the oracle to the formats' definitions, and to two outside implementations."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.oracle import E4M3, E5M2, decode_scale, encode_block, swizzled_offset

DEFINED = [
    (E4M3, {0x7E: 448, 0xFE: -448, 0x38: 1, 0x08: 2**-6, 0x07: 7 * 2**-9, 0x01: 2**-9, 0x78: 256}),
    (E5M2, {0x7B: 57344, 0xFB: -57344, 0x3C: 1, 0x04: 2**-14, 0x03: 3 * 2**-16, 0x01: 2**-16}),
]


@pytest.mark.parametrize(("element", "table"), DEFINED)
def test_defined_values(element, table):
    assert {code: element.decode(code) for code in table} == table
    assert [element.encode(value) for value in table.values()] == list(table)
    assert [str(element.decode(code)) for code in (0x00, 0x80)] == ["0.0", "-0.0"]
    assert [element.encode(zero) for zero in (0.0, -0.0)] == [0x00, 0x80]


def test_non_finite_codes():
    assert [code for code in range(256) if math.isnan(E4M3.decode(code))] == [0x7F, 0xFF]
    assert [code for code in range(128) if math.isnan(E5M2.decode(code))] == [0x7D, 0x7E, 0x7F]
    assert (E5M2.decode(0x7C), E5M2.decode(0xFC)) == (math.inf, -math.inf)
    assert [decode_scale(code) for code in (0, 127, 254)] == [2.0**-127, 1, 2.0**127]
    assert math.isnan(decode_scale(255))


@pytest.mark.parametrize(
    ("decode", "dtype"),
    [
        (E4M3.decode, ml_dtypes.float8_e4m3fn),
        (E5M2.decode, ml_dtypes.float8_e5m2),
        (decode_scale, ml_dtypes.float8_e8m0fnu),
    ],
)
def test_all_codes_decode_as_in_ml_dtypes(decode, dtype):
    theirs = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)
    assert [str(decode(code)) for code in range(256)] == [str(float(value)) for value in theirs]


@pytest.mark.parametrize(
    ("element", "dtype"), [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2)]
)
def test_values_round_as_in_ml_dtypes(element, dtype):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = every_half[np.abs(every_half) <= element.largest].astype(np.float32)
    theirs = values.astype(dtype).view(np.uint8)
    assert [element.encode(value) for value in values.tolist()] == theirs.tolist()


@pytest.mark.parametrize(("rounding", "mode"), [("ceil", "RCEIL"), ("floor", "FLOOR")])
@pytest.mark.parametrize(
    ("element", "dtype"), [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)]
)
def test_blocks_are_those_of_torchao(element, dtype, rounding, mode):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    torch.manual_seed(0)
    # torchao differs on purpose for non-finite blocks and for the smallest scale.
    blocks = (torch.randn(300, 32) * torch.logspace(-25, 25, 300)[:, None]).bfloat16()
    scales, data = to_mx(blocks, dtype, 32, ScaleCalculationMode[mode])
    theirs = zip(
        scales.view(torch.uint8).flatten().tolist(), data.view(torch.uint8).tolist(), strict=True
    )
    assert [encode_block(block, element, rounding) for block in blocks.tolist()] == list(theirs)


@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (128, 4), (160, 90), (300, 7)])
def test_swizzle_is_that_of_torchao(rows, blocks):
    from torchao.prototype.mx_formats.utils import to_blocked

    numbered = torch.arange(1, rows * blocks + 1).view(rows, blocks)
    offsets = [
        swizzled_offset(row, block, blocks) for row in range(rows) for block in range(blocks)
    ]
    assert to_blocked(numbered).flatten()[offsets].tolist() == numbered.flatten().tolist()
