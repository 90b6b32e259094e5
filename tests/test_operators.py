"""The torch operators, and the corners of autograd that need no second rank."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import overlap
from overlap import all_gather_gemm as ag
from overlap import gemm, quantize
from overlap.formats import E4M3
from overlap.ops import replicated_gemm

SCALINGS = (None, "fp8", "mxfp8")
CALLS = {
    "gather": lambda a, b, bias, s: ag(a, b, bias=bias, dim=1, scaling=s, return_gathered=True)[0],
    "list": lambda a, b, bias, s: ag(a, [b, b], bias=[None, bias], scaling=s)[1],
    "own scales": lambda a, b, bias, s: ag(quantize(a, "fp8"), b, return_gathered=True)[0],
    "scatter": lambda a, b, bias, s: overlap.gemm_reduce_scatter(a, b, bias=bias, scaling=s),
    "reduce": lambda a, b, bias, s: overlap.gemm_all_reduce(a, b, out_dtype=torch.half, scaling=s),
    "replicated": lambda a, b, bias, s: replicated_gemm(a, b, bias=bias, scaling=s),
    "c": lambda a, b, bias, s: gemm(a, b, bias, 0.5, 2, scaling=s),
    "vectors": lambda a, b, bias, s: gemm(a[0, 0], b[:, 0], scaling=s),
    "both orientations": lambda a, b, bias, s: gemm(a, quantize(b, s or "fp8", dim=(0, 1))),
    "fp8 output": lambda a, b, bias, s: gemm(gemm(a, b, out_dtype=E4M3, scaling=s), b.t()),
}


def leaves(device, transposed=True):
    torch.manual_seed(0)
    a, b, bias = (torch.randn(shape, device=device) for shape in [(2, 5, 40), (40, 24), 24])
    return [
        each.requires_grad_() for each in (a, b.t().contiguous().t() if transposed else b, bias)
    ]


def step(call, tensors, scaling):
    output = call(*tensors, scaling)
    return output, torch.autograd.grad(output.square().sum(), tensors, allow_unused=True)


class FakeComparison(TorchDispatchMode):
    """Runs each of our operators on fake tensors too."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        real = operator(*args, **kwargs or {})
        if operator.namespace == "overlap":
            self.seen.add(operator.name())
            with FakeTensorMode() as mode:
                fake = operator(
                    *tree_map(lambda x: mode.from_tensor(x) if torch.is_tensor(x) else x, args)
                )
            for one, other in zip(real, fake, strict=True):
                assert (one.shape, one.dtype, one.device) == (
                    other.shape,
                    other.dtype,
                    other.device,
                )
                assert all(
                    s == t
                    for n, s, t in zip(one.shape, one.stride(), other.stride(), strict=True)
                    if n > 1
                )
        return real


@pytest.mark.parametrize(
    ("name", "scaling", "transposed"), [*itertools.product(CALLS, SCALINGS, (True, False))]
)
def test_operators_equal_eager_calls_and_their_fakes(one_rank, device, name, scaling, transposed):
    expected = step(CALLS[name], leaves(device, transposed), scaling)
    with FakeComparison() as comparison:
        found = step(CALLS[name], leaves(device, transposed), scaling)
    assert_close(found, expected, rtol=0, atol=0)
    assert "overlap::backward" in comparison.seen


@pytest.mark.parametrize("name", CALLS)
def test_every_form_compiles_whole(one_rank, name):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    assert_close(*(step(call, leaves("cpu"), "mxfp8") for call in (compiled, CALLS[name])))


def test_a_compiled_call_fills_out():
    a, b, _ = (each.detach() for each in leaves("cpu"))
    out = torch.zeros(2, 5, 24)
    torch.compile(lambda: gemm(a, b, out=out), fullgraph=True, backend="aot_eager")()
    assert_close(out, a @ b)


@pytest.mark.parametrize("a_shape", [(40,), (5, 40), (2, 5, 40)])
@pytest.mark.parametrize("b_shape", [(40,), (40, 1), (40, 24)])
def test_vectors_and_a_broadcast_c_get_matmuls_gradients(one_rank, device, a_shape, b_shape):
    tensors = [
        torch.randn(s, device=device, requires_grad=True) for s in (a_shape, b_shape, b_shape[1:])
    ]
    expected = step(lambda a, b, c, _: 0.5 * (a @ b) + 2 * c, tensors, None)
    assert_close(step(CALLS["c"], tensors, None), expected, rtol=1e-4, atol=1e-3)
    for function in (overlap.gemm_all_reduce, ag, overlap.gemm_reduce_scatter)[
        : 2 * len(a_shape) - 1
    ]:
        found = step(lambda a, b, c, _, f=function: 0.5 * f(a, b) + 2 * c, tensors, None)
        assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_one_tensor_may_be_both_operands(device):
    x = torch.randn(8, 8, device=device, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x, x).sum(), x) for f in (gemm, torch.mm)))


def test_a_weights_gradient_has_its_layout(device):
    for transposed in (True, False):
        a, b, _ = leaves(device, transposed)
        assert torch.autograd.grad(gemm(a, b).sum(), b)[0].stride() == b.stride()


def test_what_cannot_be_differentiated_raises():
    a, b, _ = leaves("cpu")
    (first,) = torch.autograd.grad(gemm(a, b).square().sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        gemm(forward_ad.make_dual(a.detach(), a.detach()), b.detach())


def test_a_gradient_that_has_no_memory_counts_as_zeros(device):
    a, b, _ = leaves(device)
    found = torch.autograd.grad(gemm(a, b).sgn().sum(), (a, b))
    assert not any(gradient.any() for gradient in found)
