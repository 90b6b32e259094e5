"""A matrix as a plan sees it: a layout at an offset from one of the call's pointers."""

import math
from typing import NamedTuple, Self

import torch

from overlap import _C
from overlap.layouts import ALIGNMENT

ABSOLUTE = 0
# An aligned address for a library that inspects a pointer before the real one is known.
STAND_IN = 256


class Matrix(NamedTuple):
    base: int
    offset: int  # In bytes; strides are in elements.
    dtype: torch.dtype
    rows: int
    cols: int
    row_stride: int
    col_stride: int = 1
    batch: int = 1
    batch_stride: int = 0

    @classmethod
    def at(cls, base: int, offset: int, dtype: torch.dtype, rows: int, cols: int) -> Self:
        return cls(base, offset, dtype, rows, cols, cols)

    @classmethod
    def of(cls, base: int, tensor: torch.Tensor) -> Self:
        """A `readable` matrix; a dense vector or scalar becomes one row."""
        if tensor.dim() < 2:
            return cls.at(base, 0, tensor.dtype, 1, tensor.numel())
        if tensor.is_contiguous():
            return cls.at(base, 0, tensor.dtype, *tensor.shape)
        rows, cols = tensor.shape
        return cls(base, 0, tensor.dtype, rows, cols, tensor.stride(0), tensor.stride(1))

    @property
    def address(self) -> _C.Address:
        return _C.Address(self.base, self.offset)

    @property
    def row_major(self) -> bool:
        return self.col_stride == 1

    @property
    def pitch(self) -> int:
        return self.row_stride if self.row_major else self.col_stride

    @property
    def is_dense(self) -> bool:
        return self.batch == 1 and self.row_major and self.row_stride == self.cols

    @property
    def nbytes(self) -> int:
        return self.batch * self.rows * self.cols * self.dtype.itemsize

    @property
    def alignment(self) -> int:
        """In bytes, of the start of every row or column. Bases are always aligned."""
        size = self.dtype.itemsize
        return math.gcd(ALIGNMENT, self.offset, self.pitch * size, self.batch_stride * size)

    def t(self) -> Self:
        return self._replace(
            rows=self.cols, cols=self.rows, row_stride=self.col_stride, col_stride=self.row_stride
        )

    def take_rows(self, start: int, count: int, batch: int = 1, every: int = 0) -> Self:
        """`count` rows from `start`; or `batch` such runs, starting `every` rows apart."""
        return self._replace(
            offset=self.offset + start * self.row_stride * self.dtype.itemsize,
            rows=count,
            batch=batch,
            batch_stride=every * self.row_stride if batch > 1 else 0,
        )

    def split_rows(self, batch: int) -> Self:
        count = self.rows // batch
        return self.take_rows(0, count, batch, count)
