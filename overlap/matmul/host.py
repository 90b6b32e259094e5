"""The primitives on the CPU, as callbacks into PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from overlap import _C
from overlap.formats import as_bytes
from overlap.matmul.engine import Engine, Epilogue
from overlap.matmul.operand import Operand, block_scales, tensor_scale
from overlap.matmul.route import Route
from overlap.plan.matrix import Matrix
from overlap.quant import reference


class _Memory:
    """Turns a plan's matrices into tensors, given one call's pointers."""

    def __init__(self, pointers: list[int]) -> None:
        self._pointers = pointers

    def batch(self, matrix: Matrix) -> Tensor:
        shape = (matrix.batch, matrix.rows, matrix.cols)
        if 0 in shape:
            return torch.empty(shape, dtype=matrix.dtype, device="cpu")
        strides = (matrix.batch_stride, matrix.row_stride, matrix.col_stride)
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        start = self._pointers[matrix.base] + matrix.offset
        memory = _C.host_bytes(start, count * matrix.dtype.itemsize)
        return torch.frombuffer(memory, dtype=matrix.dtype).as_strided(shape, strides)

    def read(self, matrix: Matrix) -> Tensor:
        return self.batch(matrix).flatten(0, 1)

    def write(self, matrix: Matrix, value: Tensor) -> None:
        target = self.batch(matrix)
        as_bytes(target).copy_(as_bytes(value.to(target.dtype)).reshape(target.shape))

    def product(self, a: Operand[Matrix], b: Operand[Matrix], alpha: float) -> Tensor:
        left, right = self._values(a), self._values(b)
        # An explicit output keeps autocast out of it.
        product = torch.mm(left, right.t(), out=left.new_empty(len(left), len(right)))
        if a_scale := tensor_scale(a):
            product *= self.read(a_scale)
        if b_scale := tensor_scale(b):
            product *= self.read(b_scale).t()
        return product if alpha == 1 else product * alpha

    def finish(self, out: Matrix, total: Tensor, epilogue: Epilogue) -> None:
        if epilogue.c:
            total += epilogue.beta * self.read(epilogue.c).float()
        if epilogue.bias:
            total += self.read(epilogue.bias)
        if epilogue.amax:
            self.write(epilogue.amax, total.abs().amax())
        if epilogue.out_scale:
            scaled = total * self.read(epilogue.out_scale)
            total = reference.encode(scaled, ~scaled.isnan(), out.dtype)
        self.write(out, total)

    def _values(self, operand: Operand[Matrix]) -> Tensor:
        values, scales = self.read(operand.values), block_scales(operand)
        return reference.decode_blocks(values, self.read(scales)) if scales else values.float()


class HostEngine(Engine):
    def _add(self, step: Callable[[_Memory], None]) -> None:
        self._works.append(_C.CallbackWork(lambda pointers: step(_Memory(pointers))))

    def multiply(
        self, route: Route, out: Matrix, a: Operand[Matrix], b: Operand[Matrix], epilogue: Epilogue
    ) -> None:
        self._add(lambda memory: memory.finish(out, memory.product(a, b, epilogue.alpha), epilogue))

    def multiply_skinny(
        self, parts: Matrix, a: Operand[Matrix], b: Operand[Matrix], alpha: float
    ) -> None:
        self._add(lambda memory: memory.write(parts, memory.product(a, b, alpha)))

    def combine(self, out: Matrix, parts: Matrix, epilogue: Epilogue) -> None:
        def step(memory: _Memory) -> None:
            total = torch.zeros(out.rows, out.cols, dtype=torch.float32, device="cpu")
            for part in memory.batch(parts):
                total += part
            memory.finish(out, total, epilogue)

        self._add(step)

    def convert(
        self,
        out: Matrix,
        source: Matrix,
        scales: Matrix | None = None,
        new_scales: Matrix | None = None,
    ) -> None:
        def step(memory: _Memory) -> None:
            values = memory.read(source)
            if scales and new_scales:
                values = reference.rebase(values, memory.read(scales), memory.read(new_scales))
            elif scales:
                values = reference.decode_blocks(values, memory.read(scales))
            memory.write(out, values)

        self._add(step)

    def row_scales(self, out: Matrix, scales: Matrix) -> None:
        self._add(lambda memory: memory.write(out, reference.row_scales(memory.read(scales))))

    def swizzle(self, out: Matrix, scales: Matrix) -> None:
        self._add(lambda memory: memory.write(out, reference.swizzle(memory.read(scales))))
