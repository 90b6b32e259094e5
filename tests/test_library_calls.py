"""What reaches cuBLASLt and cuBLASMp on hardware and versions that we cannot run.

Each `on_*` function runs in a process where the CPU plans as Blackwell does, and the libraries
are the recording double. Nothing here computes a product.
"""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap import hardware
from overlap.backends import choice
from overlap.backends.cublasmp import backend as cublasmp
from overlap.comm.operation import Operation
from overlap.comm.team import TEAMS, Team
from overlap.comm.topology import Place
from overlap.formats import E4M3, E5M2, Format
from overlap.matmul.cublaslt import product_work
from overlap.matmul.host import HostEngine
from overlap.matmul.route import Recipe
from overlap.problem import Problem
from tests import doubles, oracle

N, T, VEC32_UE8M0, NOT_SUPPORTED = 0, 1, 2, 7
RANKS = 2
recorder = None


def install(path):
    global recorder
    recorder = doubles.Recorder(path)
    hardware.CPU = hardware.gpu((10, 0), (13, 0))._replace(casts_fp8=False)
    cublasmp.cublasmp_version = lambda: (0, 12, 0)
    HostEngine.multiply = lambda self, *a: self._works.append(product_work(self.builder, *a))


@pytest.fixture(scope="module")
def blackwell(tmp_path_factory):
    path = doubles.build(tmp_path_factory.mktemp("double"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), install, (path,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


class Pair:
    """A group whose other rank agrees with everything."""

    def __init__(self):
        team = TEAMS[self] = Team(self, dist.HashStore(), list(range(RANKS)), 0, timeout=1)
        team.exchange = lambda topic, value=None: [value] * RANKS
        team.once(("refusal", "cublasmp", torch.device("cpu")), lambda: None)


def recorded(call, **scale_bytes):
    """The one product that `call` makes, with that many bytes from behind each named pointer."""
    products = []

    def keep(product):
        at = product.attributes
        product.bytes = {
            n: list(ctypes.string_at(at[f"{n}_POINTER"], c)) for n, c in scale_bytes.items()
        }
        products.append(product)

    recorder.on_product = keep
    call()
    (product,) = products
    return product


def mxfp8(rows, k, k_major=True):
    x = torch.randn(rows, k) * torch.logspace(-9, 9, rows)[:, None] * torch.logspace(0, 4, k)
    return overlap.quantize(x if k_major else x.t().contiguous().t(), "mxfp8")


def swizzled(scales, padded_blocks=None):
    """By the oracle: whole tiles, with zeros as padding."""
    blocks = padded_blocks or scales.shape[1]
    result = [0] * (512 * -(-len(scales) // 128) * -(-blocks // 4))
    for row, codes in enumerate(scales.view(torch.uint8).tolist()):
        for block, code in enumerate(codes):
            result[oracle.swizzled_offset(row, block, blocks)] = code
    return result


def on_cublaslt_mxfp8(a_k_major, b_k_major):
    a, weight = mxfp8(160, 96, a_k_major), mxfp8(288, 96, b_k_major)
    product = recorded(lambda: overlap.gemm(a, weight.t()), A_SCALE=1536, B_SCALE=1024)
    at = product.attributes
    assert (at["A_SCALE_MODE"], at["B_SCALE_MODE"]) == (VEC32_UE8M0, VEC32_UE8M0)
    assert (at["TRANSA"], at["TRANSB"]) == (T if b_k_major else N, N if a_k_major else T)
    assert (product.A.pointer, product.B.pointer) == (weight.data.data_ptr(), a.data.data_ptr())
    assert product.A.shape == ((96, 288) if b_k_major else (288, 96))
    assert product.B.shape == ((96, 160) if a_k_major else (160, 96))
    assert (product.A.type, product.B.type, product.D.shape) == ("8F_E4M3", "8F_E4M3", (288, 160))
    assert product.bytes == {"A_SCALE": swizzled(weight.scales), "B_SCALE": swizzled(a.scales)}
    assert at["A_SCALE_POINTER"] % 16 == at["B_SCALE_POINTER"] % 16 == 0
    assert "FAST_ACCUM" not in at


@pytest.mark.parametrize("a_k_major", [True, False])
@pytest.mark.parametrize("b_k_major", [True, False])
def test_cublaslt_gets_mxfp8_uncopied_with_swizzled_scales(blackwell, a_k_major, b_k_major):
    blackwell(on_cublaslt_mxfp8, a_k_major, b_k_major)


def on_choice_of_copy():
    x, weight = torch.randn(64, 128), torch.randn(64, 32)
    for scaling, transposes in (("fp8", (T, N)), ("mxfp8", (N, T))):
        a, b = (overlap.quantize(each, scaling, dim=(-1, -2)) for each in (x, weight))
        product = recorded(lambda a=a, b=b: overlap.gemm(a.t(), b))
        assert (product.attributes["TRANSA"], product.attributes["TRANSB"]) == transposes
        assert product.A.pointer == b.along(0).data.data_ptr()
        assert product.B.pointer == a.along(0).data.data_ptr()


def test_per_tensor_flips_the_transposes_and_mxfp8_keeps_them(blackwell):
    blackwell(on_choice_of_copy)


def on_fp8_output():
    a, b = overlap.quantize(torch.randn(48, 64), "fp8", E5M2), torch.randn(64, 32).to(E4M3)
    for c, c_type in ((None, "16BF"), (torch.ones(32), "16BF"), (torch.ones(32).half(), "16F")):
        product = recorded(
            lambda c=c: overlap.gemm(a, b, c, out_dtype=E5M2, out_scale=0.25), D_SCALE=4
        )
        assert (product.C.type, product.D.type) == (c_type, "8F_E5M2")
        assert bool(product.C.pointer) == (c is not None)
        assert product.bytes["D_SCALE"] == torch.tensor([4.0]).view(torch.uint8).tolist()
        assert product.attributes["AMAX_D_POINTER"]


def test_fp8_output_has_a_16_bit_c(blackwell):
    blackwell(on_fp8_output)


def on_cublasmp_mxfp8(operation, shard_rows):
    gathers, tiles = operation == "all_gather_gemm", -(-shard_rows // 128)
    a, weight, group = mxfp8(shard_rows * (1 if gathers else RANKS), 160), mxfp8(96, 160), Pair()
    shares = a.scales.view(torch.uint8).chunk(RANKS if operation == "gemm_reduce_scatter" else 1)
    expected = [byte for share in shares for byte in swizzled(share, 8)]
    count = 1024 * tiles * (1 if gathers else RANKS)
    product = recorded(
        lambda: getattr(overlap, operation)(a, weight.t(), group=group, backend="cublasmp"),
        A_SCALE=1024,
        B_SCALE=count,
    )
    at, rows = product.attributes, 128 * tiles
    assert (at["A_SCALE_MODE"], at["B_SCALE_MODE"]) == (VEC32_UE8M0, VEC32_UE8M0)
    assert (at["TRANSA"], at["TRANSB"], product.A.type, product.B.type) == (
        T,
        N,
        "8F_E4M3",
        "8F_E4M3",
    )
    assert product.B.shape == (256 if gathers else 256 * RANKS, rows * RANKS)
    assert product.B.block == (256, rows * RANKS if operation == "gemm_all_reduce" else rows)
    assert product.bytes["A_SCALE"] == swizzled(weight.scales, 8)
    assert product.bytes["B_SCALE"] == expected + [0] * (count - len(expected))


@pytest.mark.parametrize("operation", ["all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce"])
@pytest.mark.parametrize("shard_rows", [32, 128, 160])
def test_cublasmp_gets_whole_scale_tiles_for_each_rank(blackwell, operation, shard_rows):
    blackwell(on_cublasmp_mxfp8, operation, shard_rows)


def on_old_cublasmp():
    a, b = torch.randn(32, 64).bfloat16(), overlap.quantize(torch.randn(64, 48), "fp8")
    keywords = {"group": Pair(), "backend": "cublasmp"}
    with mock.patch.object(cublasmp, "cublasmp_version", return_value=(0, 8, 1)):
        mixed = recorded(lambda: overlap.gemm_reduce_scatter(a, b, **keywords))
        fast = overlap.FP8(fast_accum=True)
        fp8 = recorded(lambda: overlap.gemm_reduce_scatter(a, b, scaling=fast, **keywords))
    assert (mixed.A.type, mixed.B.type, fp8.A.type) == ("32F", "32F", "8F_E4M3")
    assert not {"POINTER_MODE", "FAST_ACCUM"} & {*mixed.attributes, *fp8.attributes}


def test_an_old_cublasmp_gets_no_attribute_that_it_lacks(blackwell):
    blackwell(on_old_cublasmp)


def on_two_hosts(malloc_status):
    group, gpu, plain = Pair(), torch.device("cuda", 0), Format(torch.bfloat16)
    team = TEAMS[group]
    team.once(("places", gpu), lambda: [Place(h, h, hardware.CPU, gpu=h) for h in ("a", "b")])
    team.once(("profile", gpu), dict)
    problem = Problem(Operation.ALL_GATHER, Recipe(plain, plain), plain.dtype, 8, 8, (8,))
    with (
        mock.patch.dict(recorder.statuses, cublasMpMalloc=malloc_status),
        mock.patch.multiple(
            cublasmp,
            cublasmp_refusal=lambda: None,
            hardware_of=lambda device: hardware.CPU,
            make_room=mock.DEFAULT,
        ),
        mock.patch.multiple(
            torch.cuda,
            synchronize=mock.DEFAULT,
            is_current_stream_capturing=lambda: False,
            get_device_capability=lambda device: (9, 0),
        ),
        mock.patch.object(recorder, "ncclCommDestroy", create=True) as destroy,
    ):
        options, passed_over = choice.choose(team, gpu, problem, None)
    assert destroy.call_count == 1
    return options.name, passed_over


def test_across_hosts_auto_takes_cublasmp_only_if_it_gets_symmetric_memory(blackwell):
    assert blackwell(on_two_hosts, 0)[0] == "cublasmp"
    name, passed_over = blackwell(on_two_hosts, NOT_SUPPORTED)
    assert name == "torch"
    assert "no symmetric memory" in passed_over["cublasmp"]
