"""A bad argument raises an error that names the value, the rule and the remedy."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap import all_gather_gemm as ag
from overlap import gemm, quantize
from overlap import gemm_all_reduce as ar
from overlap import gemm_reduce_scatter as rs
from overlap.comm.team import TEAMS
from overlap.comm.topology import Place, mapping_refusal
from overlap.libraries import version_refusal

A, B = torch.ones(4, 32), torch.ones(32, 8)
E4M3 = torch.float8_e4m3fn

BAD_CALLS = [
    (lambda: ag(A, B.t()), ValueError, r"\(4, 32\) and b \(8, 32\).*weight\.t\(\)"),
    (lambda: ag(A, B.half()), TypeError, "a is torch.float32 but b is torch.float16: cast"),
    (lambda: ag(A.double(), B.double()), TypeError, "a is torch.float64: cast it to bfloat16"),
    (lambda: ag(A, B.to("meta")), ValueError, "b is on meta but a is on cpu: move"),
    (lambda: ag(A.to("meta"), B.to("meta")), ValueError, "a is on meta: move it"),
    (lambda: ag(A.numpy(), B), TypeError, "a is a ndarray: pass a tensor"),
    (lambda: ag(A.to_sparse(), B), TypeError, "a is a sparse tensor"),
    (lambda: ag(A, B[None]), ValueError, r"b has shape \(1, 32, 8\): pass a matrix"),
    (lambda: ar(A[0, 0], B), ValueError, "a is a scalar"),
    (lambda: ag(A, []), ValueError, "empty list"),
    (lambda: rs(A, [B]), TypeError, "b is a list: pass a tensor"),
    (lambda: ag(A, [B, B.half()]), TypeError, "give all weights one format"),
    (lambda: ag(A, [B, B], bias=B[0]), ValueError, "list of 2 weights"),
    (lambda: rs(A, B, bias=A[0]), ValueError, r"bias has shape \(32,\).*vector of 8"),
    (lambda: rs(A, B, bias=B[0].to(E4M3)), TypeError, "bias is torch.float8_e4m3fn"),
    (lambda: rs(A, B, dim=-1), ValueError, "dim=-1.*other than the last"),
    (lambda: ag(A, B, dim=2), ValueError, r"dim=2 and a has shape \(4, 32\)"),
    (lambda: ag(A, B, dim="0"), TypeError, "dim is '0'"),
    (lambda: rs(A, B, out_dtype=E4M3), TypeError, "Only gemm has FP8 output"),
    (lambda: ar(A, B, backend="nccl"), ValueError, "'nccl': choose from auto, .*ring, "),
    (lambda: ar(A, B, backend=overlap.Ring), TypeError, r"such as overlap\.Ring\(\)"),
    (lambda: ar(A, B, backend="cublasmp"), overlap.UnsupportedError, "runs on CUDA tensors"),
    (lambda: ar(A, B, scaling="nvfp4"), ValueError, "'nvfp4': choose from fp8, mxfp8"),
    (lambda: ar(A, B, group=[0]), TypeError, "group is a list: pass a ProcessGroup"),
    (lambda: ar(A, B, group="gone"), ValueError, "no process group has the name 'gone'"),
    (
        lambda: ar(A, B.to(E4M3).requires_grad_()),
        TypeError,
        "b is .*e4m3fn and requires a gradient",
    ),
    (lambda: ar(A.numpy(), B.clone().requires_grad_()), TypeError, "a is a ndarray"),
    (lambda: gemm(A, B.clone().requires_grad_(), out=B[:4]), ValueError, "out= cannot carry"),
    (lambda: ag(quantize(A, "fp8"), B, scaling="mxfp8"), ValueError, "a is fp8 but b is mxfp8"),
    (lambda: ag(A, quantize(B, "mxfp8")), ValueError, "b has MXFP8 blocks along dim -1.*dim=-2"),
    (lambda: gemm(quantize(A, "mxfp8", dim=0), B), ValueError, "a has MXFP8 blocks along dim -2"),
    (lambda: gemm(A, B, B), ValueError, r"c has shape \(32, 8\).*\(4, 8\)"),
    (lambda: gemm(A, B, alpha=A), TypeError, "alpha is a Tensor"),
    (lambda: gemm(A, B, out=A), ValueError, r"out has shape \(4, 32\)"),
    (lambda: gemm(A, B, out=B[:4], out_dtype=E4M3), TypeError, "drop out_dtype"),
    (lambda: gemm(A, B, out_scale=2), ValueError, "out_scale is for FP8 output"),
    (lambda: overlap.CublasMp("atomic"), ValueError, "'atomic': choose from default, split_p2p"),
    (lambda: overlap.Ring(streams=3), ValueError, "streams must be 1 or 2"),
    (lambda: overlap.explain("all_to_all", A, B), ValueError, "unknown operation 'all_to_all'"),
    (lambda: overlap.configure(timeout=0), ValueError, "positive and finite"),
    (lambda: overlap.reserve(-1, 8), ValueError, "rows is -1"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_call(one_rank, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert (ar(A, B) == 32).all()


def test_without_a_process_group():
    with pytest.raises(ValueError, match=r"torchrun.*init_process_group"):
        ag(A, B)


def test_parameters_work_under_no_grad(one_rank):
    layer = torch.nn.Linear(32, 8)
    with torch.no_grad():
        for scaling, tolerance in ((None, 1e-5), ("fp8", 0.2), ("mxfp8", 0.2)):
            result = ag(A, layer.weight.t(), bias=layer.bias, scaling=scaling)
            torch.testing.assert_close(result, layer(A), atol=tolerance, rtol=0)


def test_state_goes_with_its_process_group():
    for _ in range(2):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        ar(A, B)
        count = len(TEAMS)
        dist.destroy_process_group()
        assert len(TEAMS) == count - 1


@pytest.mark.parametrize(
    ("cublasmp", "nccl", "found"),
    [
        (None, (2, 30, 7), "found cuBLASMp none and NCCL 2.30.7"),
        ((0, 7, 0), (2, 30, 7), "found cuBLASMp 0.7.0 and NCCL 2.30.7"),
        ((0, 8, 0), (2, 30, 7), "found cuBLASMp 0.8.0"),
        ((0, 12, 0), (2, 28, 9), "found cuBLASMp 0.12.0 and NCCL 2.28.9"),
    ],
)
def test_an_old_library_is_named_with_its_install_command(cublasmp, nccl, found):
    refusal = version_refusal(cublasmp, nccl)
    assert "needs cuBLASMp 0.8.1 and NCCL 2.29.2" in refusal
    assert found in refusal
    assert 'pip install --no-deps "nvidia-cublasmp-cu' in refusal
    assert version_refusal((0, 8, 1), (2, 29, 2)) is None


def test_the_ring_refuses_ranks_that_cannot_map_each_other():
    first, second = (Place("node0", "boot0", (), f"gpu{i}", i, ["gpu0", "gpu1"]) for i in (0, 1))
    assert mapping_refusal([first, second]) is None
    assert "node0, node1" in mapping_refusal([first, second._replace(host="node1", system="boot1")])
    assert "no peer access" in mapping_refusal([first, second._replace(reachable_gpus=["gpu1"])])
    assert "launch/share-gpu" in mapping_refusal([first, first])
    assert mapping_refusal([first._replace(may_map_shared_gpu=True)] * 2) is None
    assert "up to 32 ranks" in mapping_refusal([first] * 33)


def test_import_starts_nothing():
    probe = (
        "import sys, overlap, torch; "
        "print(torch.cuda.is_initialized(), torch.distributed.is_initialized(), "
        "'overlap.kernels' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", probe], text=True).split() == ["False"] * 3
    )
