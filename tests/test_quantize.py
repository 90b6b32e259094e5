import math

import pytest
import torch

import overlap
from overlap import QuantizedTensor, quantize
from overlap.formats import E4M3, E5M2, E8M0
from tests import oracle

ELEMENTS = [(E4M3, oracle.E4M3), (E5M2, oracle.E5M2)]
SOURCES = [torch.bfloat16, torch.float16, torch.float32]


def codes(tensor):
    return tensor.view(torch.uint8).tolist()


def hard_values(rows, cols, dtype):
    torch.manual_seed(0)
    info = torch.finfo(dtype)
    sizes = torch.linspace(math.log2(info.tiny) - 8, math.log2(info.max) - 3, rows).exp2()
    x = torch.randn(rows, cols) * sizes[:, None]
    x[3], x[4, :32] = 0, -0.0
    x[5, 0], x[6, 40], x[7, -1] = math.nan, math.inf, -math.inf
    above = 1 + info.eps
    for row, amax in enumerate((448, 448 * above, 57344, 57344 * above, 512, info.max), 8):
        x[row] = torch.linspace(-1, 1, cols) * amax
    return x.to(dtype)


@pytest.mark.parametrize("rounding", ["ceil", "floor"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("dtype", "element"), ELEMENTS)
def test_mxfp8_matches_the_oracle_in_both_orientations(device, dtype, element, source, rounding):
    x = hard_values(45, 70, source)
    both = quantize(x.to(device), overlap.MXFP8(rounding=rounding), dtype, dim=(1, 0))
    for q, matrix in ((both.along(1), x), (both.along(0).t(), x.t())):
        blocks = [
            [oracle.encode_block(block.tolist(), element, rounding) for block in row.split(32)]
            for row in matrix
        ]
        assert codes(q.scales) == [[scale for scale, _ in row] for row in blocks]
        assert codes(q.data) == [[code for _, block in row for code in block] for row in blocks]
        swizzled = [0] * 512
        for row, scales in enumerate(codes(q.scales)):
            for block, scale in enumerate(scales):
                swizzled[oracle.swizzled_offset(row, block, len(scales))] = scale
        assert codes(q.swizzled_scales) == swizzled


def test_swizzle_spans_tiles(device):
    q = quantize(torch.randn(300, 400, device=device), "mxfp8")
    offsets = [oracle.swizzled_offset(row, block, 13) for row in range(300) for block in range(13)]
    swizzled = q.swizzled_scales.view(torch.uint8)
    assert swizzled[offsets].tolist() == codes(q.scales.flatten())
    assert (len(swizzled), int(swizzled.count_nonzero())) == (384 * 16, 300 * 13)


@pytest.mark.parametrize(("dtype", "element"), ELEMENTS)
def test_a_given_scale_rounds_every_half_as_the_oracle_does(device, dtype, element):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    q = quantize(x.to(device), "fp8", dtype, scale=0.25)
    assert q.scales == 0.25
    assert codes(q.data) == [element.encode(value * 4) for value in x.tolist()]


@pytest.mark.parametrize(("dtype", "element"), ELEMENTS)
def test_current_scaling_uses_the_largest_finite_magnitude(device, dtype, element):
    x = torch.tensor([1.0, -3.5, math.inf, math.nan, 0.0], device=device)
    q = quantize(x, "fp8", dtype)
    assert (q.amax, q.scales) == (3.5, 3.5 / element.largest)
    assert list(map(str, q.dequantize().tolist())) == ["1.0", "-3.5", "nan", "nan", "0.0"]


@pytest.mark.parametrize("scaling", ["fp8", "mxfp8"])
@pytest.mark.parametrize("value", [0.0, 2.0**-130, 2.0**120])
def test_extreme_tensors_survive(device, scaling, value):
    x = torch.full((2, 40), value, device=device)
    torch.testing.assert_close(quantize(x, scaling).dequantize(), x, rtol=1e-6, atol=0)


@pytest.mark.parametrize("plain_rows", [1, 32])
@pytest.mark.parametrize(("dtype", "element"), ELEMENTS)
def test_every_element_decodes_under_every_scale(device, dtype, element, plain_rows):
    data = torch.zeros(256 * 256, 32, dtype=torch.uint8)
    data[:, 0] = torch.arange(256).repeat(256)
    scales = torch.arange(256, dtype=torch.uint8).repeat_interleave(256)[:, None]
    q = QuantizedTensor(data.to(device), scales.to(device), dtype=dtype)
    values = [oracle.decode_scale(s) * element.decode(e) for s in range(256) for e in range(256)]
    expected = torch.tensor(values, dtype=torch.float64)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(q.dequantize(torch.float64)[:, 0].cpu(), expected, **exactly)
    # Through a product too, as far as BF16 reaches.
    ones = torch.ones(32, plain_rows, dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(overlap.gemm(q, ones)[:, 0].cpu(), expected.bfloat16(), **exactly)


@pytest.mark.parametrize("scaling", ["fp8", "mxfp8"])
def test_layout_and_leading_dimensions_do_not_change_values(device, scaling):
    x = torch.randn(6, 5, 70, device=device)
    expected = quantize(x.view(30, 70), scaling).dequantize()
    assert torch.equal(quantize(x, scaling).dequantize().view(30, 70), expected)
    transposed = x.view(30, 70).t().contiguous().t()
    assert torch.equal(quantize(transposed, scaling).dequantize(), expected)
    assert torch.equal(quantize(transposed.t(), scaling, dim=0).t().dequantize(), expected)


def test_per_tensor_orientations_are_transposed_copies(device):
    q = quantize(torch.randn(48, 80, device=device), "fp8", dim=(-1, -2))
    rows, columns = q.along(-1).data, q.along(-2).data
    assert (rows.stride(), columns.stride()) == ((80, 1), (1, 48))
    assert codes(rows) == codes(columns)


def test_a_given_scale_is_copied():
    scale = torch.tensor([2.0])
    q = quantize(torch.full((4,), 8.0), "fp8", scale=scale)
    scale *= 3
    assert q.dequantize().tolist() == [8] * 4


def test_raw_bytes_round_trip():
    q = quantize(torch.randn(40, 8).half(), "mxfp8", E5M2, dim=0)
    data, scales = q.data.view(torch.uint8), q.scales.view(torch.uint8)
    again = QuantizedTensor(data, scales, dim=0, dtype=E5M2, source_dtype=torch.float16)
    assert again.scales.dtype == E8M0
    assert torch.equal(again.dequantize(), q.dequantize())
    assert torch.equal(again.swizzled_scales.view(torch.uint8), q.swizzled_scales.view(torch.uint8))


X, DATA = torch.ones(4, 64), torch.ones(4, 64).to(E4M3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(X, "int8"), ValueError, "unknown scaling 'int8'.*fp8, mxfp8"),
        (lambda: quantize(X.double(), "fp8"), TypeError, "x is torch.float64"),
        (lambda: quantize(X, "fp8", torch.float16), TypeError, "dtype is torch.float16"),
        (lambda: quantize(X, "fp8", dim=2), ValueError, "dim=2 does not exist"),
        (lambda: quantize(X, "fp8", dim=(1, -1)), ValueError, "one dimension, or both"),
        (lambda: quantize(X[None], "mxfp8", dim=1), ValueError, "only a matrix"),
        (lambda: quantize(X, "mxfp8", scale=1), ValueError, 'scale= is for "fp8"'),
        (lambda: quantize(X, "fp8", scale=0), ValueError, "scale is 0.*positive"),
        (lambda: quantize(X, "fp8", scale=X), ValueError, "pass one float"),
        (lambda: quantize(X, "mxfp8").along(0), ValueError, r"dim=\(-1, -2\)"),
        (lambda: quantize(X, "fp8").swizzled_scales, ValueError, "only MXFP8"),
        (lambda: overlap.MXFP8(rounding="even"), ValueError, "unknown rounding 'even'"),
        (lambda: QuantizedTensor(X, 1.0), TypeError, "dtype is torch.float32"),
        (lambda: QuantizedTensor(X.byte(), 1.0), TypeError, "name its format"),
        (lambda: QuantizedTensor(DATA, torch.ones(4, 2)), ValueError, "pass one scale"),
        (
            lambda: QuantizedTensor(DATA, torch.ones(1).half()),
            TypeError,
            "scales are torch.float16",
        ),
        (
            lambda: QuantizedTensor(DATA, torch.ones(512).byte()),
            ValueError,
            r"\(4, 2\).*unswizzled",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
