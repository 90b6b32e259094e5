"""Builds every kernel for real GPUs without one, from the launches that the engine would make."""

from types import SimpleNamespace

import pytest
import torch

from overlap import hardware
from overlap.formats import E4M3, E5M2, E8M0
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand
from overlap.matmul.route import Kernel, Route
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder

pytest.importorskip("triton", reason="this build of torch has no Triton")

from overlap.kernels import cast_blocks, cast_tensor, codec, flags, loader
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
