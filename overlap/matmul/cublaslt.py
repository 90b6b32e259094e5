"""Describes a product to cuBLASLt.

The library is column-major, so it computes out.T = b @ a.T: our b is its A, and our a is its B.
"""

from functools import lru_cache

import torch

from overlap import _C
from overlap.formats import PLAIN_TYPES
from overlap.libraries import compute_type, constant, data_type
from overlap.matmul.engine import Epilogue
from overlap.matmul.operand import Operand
from overlap.matmul.route import Kernel, Route
from overlap.plan.matrix import ABSOLUTE, STAND_IN, Matrix
from overlap.plan.program import Builder

_Layout = tuple[int, int, int, int, int, int, int]
_SCALE_MODES = {Kernel.BLOCK_SCALED: "VEC32_UE8M0", Kernel.REBASED: "OUTER_VEC_32F"}


def _attribute(name: str) -> int:
    return constant(f"CUBLASLT_MATMUL_DESC_{name}")


def _layout(matrix: Matrix, batch: int) -> _Layout:
    inner, outer = (matrix.cols, matrix.rows) if matrix.row_major else (matrix.rows, matrix.cols)
    dtype = data_type(matrix.dtype)
    return dtype, inner, outer, matrix.pitch, batch, matrix.batch_stride, matrix.alignment


@lru_cache(maxsize=4096)
def _product(
    device: int | None,
    compute: int,
    attributes: tuple[tuple[int, tuple[int, int]], ...],
    layouts: tuple[_Layout, ...],
) -> _C.LtProduct:
    described = [_C.LtLayout(*layout) for layout in layouts]
    return _C.LtProduct(device or 0, compute, dict(attributes), described)


def product_work(
    builder: Builder,
    route: Route,
    out: Matrix,
    a: Operand[Matrix],
    b: Operand[Matrix],
    epilogue: Epilogue,
    device_factors: Matrix | None = None,
) -> _C.Work:
    """`device_factors` replaces the epilogue's alpha and beta."""
    settings = {
        "TRANSA": constant("CUBLAS_OP_T" if b.values.row_major else "CUBLAS_OP_N"),
        "TRANSB": constant("CUBLAS_OP_N" if a.values.row_major else "CUBLAS_OP_T"),
    }
    pointers = {"BIAS": epilogue.bias, "D_SCALE": epilogue.out_scale, "AMAX_D": epilogue.amax}
    if epilogue.bias:
        settings["EPILOGUE"] = constant("CUBLASLT_EPILOGUE_BIAS")
        settings["BIAS_DATA_TYPE"] = data_type(epilogue.bias.dtype)
    if device_factors:
        settings["POINTER_MODE"] = constant("CUBLASLT_POINTER_MODE_DEVICE")
    for side, operand in (("A", b), ("B", a)) if route.on_fp8_cores else ():
        swizzled = route.kernel is Kernel.BLOCK_SCALED
        pointers[f"{side}_SCALE"] = operand.swizzled if swizzled else operand.scales
        if mode := _SCALE_MODES.get(route.kernel):
            settings[f"{side}_SCALE_MODE"] = constant(f"CUBLASLT_MATMUL_MATRIX_SCALE_{mode}")
    addresses = {_attribute(f"{name}_POINTER"): at.address for name, at in pointers.items() if at}
    attributes = {_attribute(name): (value, 4) for name, value in settings.items()}
    attributes |= dict.fromkeys(addresses, (STAND_IN, 8))
    if route.fast_accum:
        attributes[_attribute("FAST_ACCUM")] = (1, 1)

    c = epilogue.c or out
    if c.dtype not in PLAIN_TYPES:
        # C is absent, but beside an FP8 output it must be described as 16-bit, like the bias.
        dtype = epilogue.bias.dtype if epilogue.bias else torch.bfloat16
        c = Matrix.at(ABSOLUTE, 0, dtype, out.rows, out.cols)
    matrices = (b.values, a.values, c, out)
    layouts = tuple(_layout(matrix, out.batch) for matrix in matrices)
    product = _product(
        builder.device.index, compute_type(route.tf32), tuple(attributes.items()), layouts
    )
    workspace = builder.scratch(torch.uint8, 1, product.workspace_bytes)
    factors = device_factors.address if device_factors else (epilogue.alpha, epilogue.beta)
    data = [matrix.address for matrix in matrices]
    return _C.LtWork(product, data, factors, addresses, workspace.address)
