"""What the matrix of `overlap check` does not reach."""

import math

import pytest
import torch

import overlap
from overlap import gemm, quantize
from overlap.formats import E4M3, E5M2


@pytest.fixture
def integers(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-2, 3, shape).to(device, torch.bfloat16)


def exact(a, b):
    return (a.double() @ b.double()).bfloat16()


def test_one_tensor_in_two_places_does_not_stick_to_the_plan(integers):
    x, y = integers(24, 24), integers(24, 24)
    assert torch.equal(gemm(x, x, x), exact(x, x) + x)
    assert torch.equal(gemm(x, y, y), exact(x, y) + y)


@pytest.mark.parametrize("shapes", [((32,), (32, 48)), ((5, 32), (32,)), ((32,), (32,))])
@pytest.mark.parametrize("quantised", ["neither", "a", "b"])
@pytest.mark.parametrize("scaling", ["fp8", "mxfp8"])
def test_vectors_multiply_as_in_matmul(integers, shapes, quantised, scaling):
    a, b = (integers(*shape) for shape in shapes)
    left = quantize(a, scaling) if quantised == "a" else a
    right = quantize(b, scaling, dim=0) if quantised == "b" else b
    assert torch.equal(gemm(left, right), exact(a, b))


def test_a_bare_fp8_tensor_has_a_scale_of_one(integers):
    a, b = integers(20, 32), integers(32, 16)
    assert torch.equal(gemm(a.half(), b.to(E5M2)), exact(a, b).half())
    assert torch.equal(gemm(a.to(E4M3), b.to(E4M3)), exact(a, b))


@pytest.mark.parametrize("scaling", [None, "fp8", "mxfp8"])
def test_c_is_not_read_without_beta(integers, scaling):
    a, b = integers(32, 32), integers(32, 32)
    for right in (b, quantize(b, scaling or "fp8", dim=0)):
        out = torch.full_like(a, math.nan)
        assert torch.equal(gemm(a, right, out, beta=0, scaling=scaling), exact(a, b))
        assert gemm(a, right, out=out, scaling=scaling) is out
        assert torch.equal(out, exact(a, b))


def test_c_broadcasts_and_may_be_quantised(integers):
    a, b, c = integers(8, 16), integers(16, 32), integers(8, 1)
    assert torch.equal(gemm(a, b, c, alpha=2, beta=-1), 2 * exact(a, b) - c)
    assert torch.equal(gemm(a, b, quantize(c, "mxfp8")), exact(a, b) + c)


def test_an_fp32_c_keeps_its_digits(integers):
    a = integers(16, 16)
    c = 2**-12 - exact(a, a).float()
    assert (gemm(a, a, c) == 2**-12).all()


def test_out_may_be_strided_or_an_operand(integers):
    a, b = integers(256, 256), integers(256, 256)
    expected, out = exact(a, b), torch.empty_like(a).t()
    assert torch.equal(gemm(a, b, out=out), expected)
    assert torch.equal(gemm(a, b, out=a), expected)


def test_fp8_output_saturates_but_keeps_non_finite_values_visible(integers):
    a, b, c = integers(32, 32), integers(32, 32), integers(32, 32)
    for scaling in (None, "fp8"):
        result = gemm(a, b, out_dtype=E4M3, out_scale=2**-8, scaling=scaling)
        assert float(result.amax) == pytest.approx(float(exact(a, b).abs().max()), rel=1e-3)
        assert result.dequantize().abs().max() == 448 * 2**-8
        for bad in (math.inf, math.nan):
            c[3, 4] = bad
            result = gemm(a, b, c, out_dtype=E4M3, out_scale=1, scaling=scaling)
            assert not result.dequantize()[3, 4].isfinite()


def test_fp16_times_mxfp8_keeps_the_digits_of_one_and_the_range_of_the_other(device):
    a = torch.full((32, 32), 1 + 2**-10, dtype=torch.float16, device=device)
    b = quantize(torch.eye(32, device=device) * 2.0**-40, "mxfp8", dim=0)
    assert (gemm(a, b, out_dtype=torch.float32) == (1 + 2**-10) * 2.0**-40).all()


def test_rebasing_is_opt_in_and_drops_what_is_far_below_the_rows_largest(device):
    a = torch.zeros(32, 64, device=device)
    a[:, 0], a[:, 32], a[:, 33] = 2.0**20, 2.0**10, 1
    b = torch.zeros(64, 32, device=device)
    b[32:34] = 1
    assert (gemm(a, b, scaling="mxfp8") == 1025).all()
    rebase = overlap.MXFP8(rebase=True)
    rebased = "re-based" in overlap.explain(gemm, a, b, scaling=rebase).kernel
    assert (gemm(a, b, scaling=rebase) == (1024 if rebased else 1025)).all()
    assert rebased or device.type == "cuda"


def test_autocast_applies_as_it_does_to_matmul(device):
    a, b = torch.full((8, 8), 1 + 2**-20, device=device), torch.eye(8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(gemm(a, b), a @ b, rtol=0, atol=0)
        assert torch.equal(gemm(a, b, out=torch.empty_like(a)), a)


@pytest.mark.gpu
def test_fp32_follows_torchs_precision_setting(monkeypatch):
    a = torch.full((256, 256), 1 + 2**-20, device="cuda")
    for precision, expected in (("ieee", 1 + 2**-20), ("tf32", 1)):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        assert (gemm(a, torch.eye(256, device="cuda")) == expected).all()
