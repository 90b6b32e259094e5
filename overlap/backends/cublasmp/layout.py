"""Describes a distributed product to cuBLASMp, which infers the collective from the layouts.

The library is column-major and counts globally: its A is our weight, its B is our a, its m is our
width and its n is our rows.
"""

from typing import NamedTuple

import torch

from overlap import _C
from overlap.comm.operation import Operation
from overlap.libraries import compute_type, constant, data_type
from overlap.matmul.route import Kernel, Route
from overlap.plan.matrix import STAND_IN

# Rows, columns, block rows, block columns, leading dimension and grid.
_Layout = tuple[int, int, int, int, int, bool]
_ROW_GRID, _COLUMN_GRID = True, False


def attribute(name: str) -> int:
    return constant(f"CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_{name}")


class Description(NamedTuple):
    """Sizes are those of one rank's operands."""

    operation: Operation
    route: Route
    algorithm: str
    rows: int
    k: int
    width: int
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    out_dtype: torch.dtype
    bias: bool
    device_alpha: bool
    a_k_major: bool
    b_k_major: bool

    def product(self, session: _C.MpSession, size: int) -> _C.MpProduct:
        gathers = self.operation is Operation.ALL_GATHER
        if gathers:
            mnk = (self.width * size, self.rows * size, self.k)
        else:
            mnk = (self.width, self.rows, self.k * size)
        layouts = self._gather_layouts(*mnk) if gathers else self._reduction_layouts(size, *mnk)
        dtypes = (self.b_dtype, self.a_dtype, self.out_dtype)
        described = [
            _C.MpLayout(data_type(dtype), *layout)
            for dtype, layout in zip(dtypes, layouts, strict=True)
        ]
        compute = compute_type(self.route.tf32)
        return _C.MpProduct(session, compute, self._attributes(), mnk, described)

    def _gather_layouts(self, m: int, n: int, k: int) -> list[_Layout]:
        width, rows = self.width, self.rows
        a = (
            (k, m, k, width, k, _ROW_GRID)
            if self.b_k_major
            else (m, k, width, k, width, _COLUMN_GRID)
        )
        return [a, (k, n, k, rows, k, _ROW_GRID), (m, n, width, rows, width, _COLUMN_GRID)]

    def _reduction_layouts(self, size: int, m: int, n: int, k: int) -> list[_Layout]:
        depth, chunk = self.k, n // size
        a = (
            (k, m, depth, m, depth, _COLUMN_GRID)
            if self.b_k_major
            else (m, k, m, depth, m, _ROW_GRID)
        )
        if self.operation is Operation.ALL_REDUCE:
            return [a, (k, n, depth, n, depth, _COLUMN_GRID), (m, n * size, m, n, m, _ROW_GRID)]
        if self.a_k_major:
            b = (k, n, depth, chunk, depth, _COLUMN_GRID)
        else:
            b = (n, k, chunk, depth, n, _ROW_GRID)
        return [a, b, (m, n, m, chunk, m, _ROW_GRID)]

    def _attributes(self) -> dict[int, tuple[int, int]]:
        settings = {
            "TRANSA": constant("CUBLAS_OP_T" if self.b_k_major else "CUBLAS_OP_N"),
            "TRANSB": constant("CUBLAS_OP_N" if self.a_k_major else "CUBLAS_OP_T"),
            "ALGO_TYPE": constant(f"CUBLASMP_MATMUL_ALGO_TYPE_{self.algorithm.upper()}"),
        }
        pointers = ["A_SCALE", "B_SCALE"] if self.route.on_fp8_cores else []
        if self.operation is not Operation.ALL_GATHER:
            settings["COMMUNICATION_TYPE"] = data_type(self.out_dtype)  # The default is FP32.
        if self.operation is Operation.ALL_REDUCE:
            settings["EPILOGUE"] = constant("CUBLASMP_MATMUL_EPILOGUE_ALLREDUCE")
        if self.bias:
            settings["EPILOGUE"] = constant("CUBLASMP_MATMUL_EPILOGUE_BIAS")
            settings["BIAS_DATA_TYPE"] = data_type(self.out_dtype)
            pointers.append("BIAS")
        if self.device_alpha:
            settings["POINTER_MODE"] = constant("CUBLASMP_POINTER_MODE_DEVICE")
        if self.route.kernel is Kernel.BLOCK_SCALED:
            mode = constant("CUBLASMP_MATMUL_MATRIX_SCALE_VEC32_UE8M0")
            settings |= {"A_SCALE_MODE": mode, "B_SCALE_MODE": mode}
        attributes = {attribute(name): (value, 4) for name, value in settings.items()}
        attributes |= {attribute(f"{name}_POINTER"): (STAND_IN, 8) for name in pointers}
        if self.route.fast_accum:
            attributes[attribute("FAST_ACCUM")] = (1, 1)
        return attributes
