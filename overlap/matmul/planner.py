"""Plans a product from the engine's primitives, filling in whatever its kernel cannot do."""

import torch

from overlap.formats import BLOCK, E8M0, PLAIN_TYPES
from overlap.hardware import hardware_of
from overlap.layouts import ALIGNMENT
from overlap.matmul.engine import Engine, Epilogue
from overlap.matmul.host import HostEngine
from overlap.matmul.operand import Operand, block_scales, tensor_scale
from overlap.matmul.route import Kernel, Route
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder
from overlap.quant.reference import swizzled_count

# Shorter runs of rows would leave most of each GEMM tile empty, so they are packed first.
BATCHED_ROWS = 128


def engine_for(builder: Builder) -> Engine:
    if builder.device.type != "cuda":
        return HostEngine(builder)
    from overlap.matmul.cuda import CudaEngine

    return CudaEngine(builder)


class Planner:
    def __init__(self, builder: Builder, route: Route) -> None:
        self.engine = engine_for(builder)
        self._scratch = builder.scratch
        self._hardware = hardware_of(builder.device)
        self._route = route

    def copy(self, out: Matrix, source: Matrix) -> None:
        if source.nbytes:
            self.engine.convert(out, source)

    def prepare(self, operand: Operand[Matrix]) -> Operand[Matrix]:
        """The operand as the route's kernel reads it. One result may serve many products."""
        values, kernel = operand.values, self._route.kernel
        if not values.nbytes:
            return operand
        if values.batch > 1 and not self._batches(values):
            blocks = block_scales(operand)
            scales = self.packed(blocks) if blocks else operand.scales
            operand = Operand(self.packed(values), scales)
        if kernel is Kernel.DECODED:
            return self._decoded(operand)
        if kernel is Kernel.REBASED:
            return self._rebased(operand)
        if kernel is Kernel.SKINNY and not operand.scales and not operand.values.row_major:
            return Operand(self.packed(operand.values))
        return self._for_fp8_cores(operand) if self._route.on_fp8_cores else operand

    def prepare_for_tma(self, operand: Operand[Matrix]) -> Operand[Matrix]:
        """The operand as the fused kernel reads it."""
        values, scales, _ = (
            self._decoded(operand) if self._route.kernel is Kernel.DECODED else operand
        )
        legible = values.row_major or values.dtype.itemsize > 1
        if not legible or values.alignment < ALIGNMENT:
            values = self.packed(values)
        return Operand(values, self.packed(scales) if scales and not scales.is_dense else scales)

    def multiply(
        self, out: Matrix, a: Operand[Matrix], b: Operand[Matrix], epilogue: Epilogue
    ) -> None:
        """`a` and `b` are prepared. Either `out` or `a` may be a batch of runs of rows."""
        if not out.nbytes:
            return
        rows, direct = out.batch * out.rows, self._writes(out, epilogue)
        if out.batch > 1 and not (direct and self._batches(out) and a.values.cols):
            packed = self._scratch(out.dtype, rows, out.cols)
            self.multiply(packed, a, b, epilogue)
            self.copy(out, packed)
        elif a.values.cols == 0:
            self.engine.combine(out, out._replace(batch=0), epilogue)
        elif self._route.kernel is Kernel.SKINNY:
            self._multiply_skinny(out, a, b, epilogue)
        elif direct:
            self._multiply(out, a, b, epilogue)
        else:
            wide = self._scratch(torch.float32, rows, out.cols)
            self._multiply(wide, a, b, Epilogue(alpha=epilogue.alpha))
            self.engine.combine(out, wide, epilogue)

    def _multiply(
        self, out: Matrix, a: Operand[Matrix], b: Operand[Matrix], epilogue: Epilogue
    ) -> None:
        if out.batch > 1:
            a = Operand(a.values.split_rows(out.batch))
        elif a.values.batch > 1:
            out = out.split_rows(a.values.batch)
        self.engine.multiply(self._route, out, a, b, epilogue)

    def _multiply_skinny(
        self, out: Matrix, a: Operand[Matrix], b: Operand[Matrix], epilogue: Epilogue
    ) -> None:
        count = self.engine.skinny_parts(a.values, b.values)
        if count == 1 and not epilogue.bias and not epilogue.c:
            self.engine.multiply_skinny(out, a, b, epilogue.alpha)
            return
        parts = self._scratch(torch.float32, count * out.rows, out.cols).split_rows(count)
        self.engine.multiply_skinny(parts, a, b, epilogue.alpha)
        self.engine.combine(out, parts, epilogue)

    def _batches(self, matrix: Matrix) -> bool:
        return self._route.kernel is Kernel.PLAIN and matrix.rows >= BATCHED_ROWS

    def _writes(self, out: Matrix, epilogue: Epilogue) -> bool:
        """Whether the GEMM can apply the epilogue and store the result without losing digits."""
        if out.dtype not in PLAIN_TYPES:
            return True
        if self._route.on_fp8_cores and out.dtype == torch.float32 and epilogue.bias:
            return False  # cuBLASLt would take only a BF16 bias.
        addends = (epilogue.bias, epilogue.c)
        return self._route.writes(out.dtype) and all(m.dtype == out.dtype for m in addends if m)

    def packed(self, matrix: Matrix) -> Matrix:
        packed = self._scratch(matrix.dtype, matrix.batch * matrix.rows, matrix.cols)
        self.copy(packed, matrix)
        return packed

    def _decoded(self, operand: Operand[Matrix]) -> Operand[Matrix]:
        values, dtype = operand.values, self._route.compute
        if values.dtype == dtype:
            return operand
        if values.row_major:
            decoded = self._scratch(dtype, values.rows, values.cols)
        else:
            decoded = self._scratch(dtype, values.cols, values.rows).t()
        self.engine.convert(decoded, values, block_scales(operand))
        return Operand(decoded, tensor_scale(operand))

    def _rebased(self, operand: Operand[Matrix]) -> Operand[Matrix]:
        values, scales, _ = operand
        assert scales is not None
        new_scales = self._scratch(torch.float32, values.rows, 1)
        rebased = self._scratch(values.dtype, values.rows, values.cols)
        self.engine.row_scales(new_scales, scales)
        self.engine.convert(rebased, values, scales, new_scales)
        return Operand(rebased, new_scales)

    def _for_fp8_cores(self, operand: Operand[Matrix]) -> Operand[Matrix]:
        values, scales, swizzled = operand
        legible = values.row_major or (self._hardware.any_layout and values.rows % BLOCK == 0)
        if not legible or values.alignment < ALIGNMENT:
            values = self.packed(values)
        if (blocks := block_scales(operand)) and not swizzled:
            swizzled = self._scratch(E8M0, 1, swizzled_count(values.rows, values.cols))
            self.engine.swizzle(swizzled, blocks)
        return Operand(values, scales, swizzled)
