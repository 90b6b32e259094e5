"""Builds every kernel for real GPUs without one, from the launches that the engine would make."""

import re
from types import SimpleNamespace

import pytest
import torch

from overlap import hardware
from overlap.formats import E4M3, E5M2, E8M0
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand
from overlap.matmul.route import Kernel, Route
from overlap.options import TILES
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder

pytest.importorskip("triton", reason="this build of torch has no Triton")

from overlap.backends.fused import launch as fused_launch
from overlap.backends.fused.steps import Gemm, Room, Total
from overlap.kernels import cast_blocks, cast_tensor, codec, flags, loader
from overlap.kernels.tma import Tiled
from overlap.matmul import cuda

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32


def matrix(dtype, rows=1024, cols=1024):
    return Matrix.at(1, 0, dtype, rows, cols)


def builder(*tensors):
    """Each tensor is a dtype, for a matrix; a shape and a dtype; or None."""
    specs = [((256, 256), each) if isinstance(each, torch.dtype) else each for each in tensors]
    return Builder(CPU, [spec and torch.empty(spec[0], dtype=spec[1]) for spec in specs])


def plan_casts():
    for dtype in (E4M3, E5M2):
        parts, none = [dtype, E8M0, E8M0], [None] * 3
        for outputs in (parts + none, none + parts, parts + parts):
            cast_blocks.plan_cast(builder(BF16, *outputs), ceil=dtype == E4M3)
        cast_tensor.plan_cast(builder(BF16, ((), FP32), ((4,), FP32), dtype, dtype))
    cast_tensor.plan_amax(builder(BF16, ((), FP32)))


def plan_products(has_fp8):
    engine, scale, blocks = cuda.CudaEngine(builder()), matrix(FP32, 1, 1), matrix(E8M0, cols=32)
    engine.combine(
        matrix(BF16), matrix(BF16).split_rows(4), Epilogue(matrix(BF16, 1), matrix(FP32))
    )
    engine.row_scales(matrix(FP32, cols=1), blocks)
    engine.swizzle(matrix(E8M0, 1), blocks)
    for dtype in (E4M3, E5M2):
        values = matrix(dtype)
        engine.convert(values, values.t())
        engine.convert(matrix(BF16).t(), values.t(), blocks)
        if has_fp8:
            engine.convert(values, values, blocks, matrix(FP32, cols=1))
        for weight in (Operand(values, scale), Operand(values, blocks)):
            engine.multiply_skinny(matrix(BF16, 1), Operand(matrix(BF16, 1)), weight, 1.0)
    scaled = Operand(matrix(BF16), scale)
    engine.multiply(Route(Kernel.DECODED, BF16), matrix(BF16), scaled, scaled, Epilogue())


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_kernel_compiles_with_wide_accesses(monkeypatch, capability):
    gpu, variants = hardware.gpu(divmod(capability, 10), (13, 0)), [flags.TAKE, flags.FINISH]
    monkeypatch.setattr(codec, "hardware_of", lambda device: gpu)
    monkeypatch.setattr(loader, "load", lambda device, variant: variants.append(variant))
    monkeypatch.setattr(loader._C, "KernelWork", lambda *arguments: None)
    monkeypatch.setattr(cuda, "load_cuda", lambda: None)
    monkeypatch.setattr(cuda, "product_work", lambda *arguments: None)
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    plan_products(gpu.casts_fp8)
    if gpu.casts_fp8:
        plan_casts()

    for variant in variants:
        compiled = variant.compile(capability)
        assert compiled.metadata.global_scratch_size == 0
        ptx = compiled.asm["ptx"]
        # The extension appends exactly two pointers to the declared arguments.
        declared = ptx[ptx.index(".entry") :].partition(")")[0].count(".param")
        assert declared == len(variant.types) + 2, variant
        if variant.divisors:
            assert "ld.global.v4" in ptx or "cp.async.cg" in ptx, variant


PLAIN, FAST = Route(Kernel.PLAIN, BF16), Route(Kernel.FP8, BF16, fast_accum=True)
MOST_SHARED_BYTES = 227 * 1024
SLOW = pytest.mark.full


@pytest.fixture(params=[90, 100])
def compiled_launch(request, monkeypatch):
    """Compiles the one launch that these arguments of Launcher.works make."""
    gpu, variants = hardware.gpu(divmod(request.param, 10), (13, 0)), []
    for module in (codec, fused_launch):
        monkeypatch.setattr(module, "hardware_of", lambda device: gpu)
    monkeypatch.setattr(loader, "anchor", lambda device: 0)
    monkeypatch.setattr(loader, "structured_work", lambda *given: variants.append(given[1::2]))

    def compiled(route=None, tile="auto", **steps):
        fused_launch.Launcher(CPU, Room(132, 132), route=route, tile=tile).works(**steps)
        ((variant, arguments),) = variants
        kernel = variant.compile(request.param)
        ptx = kernel.asm["ptx"]
        # A layout is a map, four sizes and four strides. The extension appends two pointers.
        words = sum(9 if isinstance(each, Tiled) else len(each) for each in arguments) + 2
        assert ptx[ptx.index(".entry") :].partition(")")[0].count(".param") == words
        assert kernel.metadata.global_scratch_size == 0
        assert kernel.metadata.shared <= MOST_SHARED_BYTES
        assert re.search(r"st\.global\.v(2\.b64|4\.b32)", ptx)
        return request.param, ptx

    return compiled


@pytest.mark.parametrize(
    ("route", "tile", "a", "b", "out"),
    [
        (PLAIN, "128x256", matrix(BF16), matrix(BF16).t(), BF16),
        pytest.param(Route(Kernel.FP8, BF16), "auto", matrix(E5M2), matrix(E4M3), BF16, marks=SLOW),
        *(
            pytest.param(route, tile, a, b, out, marks=SLOW)
            for tile in TILES
            for route, a, b, out in (
                (PLAIN, matrix(BF16).t(), matrix(BF16), FP32),
                (FAST, matrix(E4M3), matrix(E4M3), torch.float16),
            )
        ),
    ],
)
def test_the_fused_gemm_compiles_and_keeps_its_pipeline(compiled_launch, route, tile, a, b, out):
    gemm = Gemm(True, Operand(a), Operand(b), matrix(out), 1)
    capability, ptx = compiled_launch(route, tile, gemms=[gemm])
    # Loads for the first stages come before the loop, as well as inside it.
    assert len(re.findall(r"cp\.async\.bulk\.tensor\.4d\.shared", ptx)) >= 4
    assert ("wgmma.wait_group.sync.aligned 1" if capability == 90 else "tcgen05.mma") in ptx


def test_the_fused_gemm_scales_blocks_natively_on_blackwell(compiled_launch):
    operand = Operand(matrix(E4M3), matrix(E8M0, cols=32))
    gemm = Gemm(True, operand, operand, matrix(BF16), 1)
    capability, ptx = compiled_launch(Route(Kernel.BLOCK_SCALED, BF16), gemms=[gemm])
    assert ("kind::mxf8f6f4.block_scale" in ptx) == (capability == 100)


def test_the_relay_compiles(compiled_launch):
    _, ptx = compiled_launch(total=Total(matrix(BF16), matrix(BF16)))
    assert "ld.global.cg.v4" in ptx
