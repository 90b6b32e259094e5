"""Rounds sizes, and brings tensors into the layouts that kernels take."""

import math

import torch
from torch.nn.functional import pad

from overlap.formats import as_bytes

# What cuBLASLt's fast kernels and vector loads need.
ALIGNMENT = 16


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix of `tensor`'s last dimension by all the others."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` if it is contiguous and aligned, else such a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The 2-D `tensor` if it is aligned and row- or column-major, else a dense copy."""
    (rows, cols), (row_stride, col_stride) = tensor.shape, tensor.stride()
    pitched = (col_stride == 1 and row_stride >= cols) or (row_stride == 1 and col_stride >= rows)
    return tensor if pitched and tensor.data_ptr() % ALIGNMENT == 0 else dense(tensor)


def padded(matrix: torch.Tensor, runs: int, rows: int, cols: int) -> torch.Tensor:
    """Zeros fill each of `runs` equal runs of rows, and the columns, up to `rows` × `cols`."""
    if matrix.shape == (rows, cols):
        return matrix
    run = len(matrix) // runs
    grown = pad(
        as_bytes(matrix).reshape(runs, run, matrix.shape[1]),
        (0, cols - matrix.shape[1], 0, rows // runs - run),
    )
    return grown.contiguous().view(rows, cols).view(matrix.dtype)


def trimmed(matrix: torch.Tensor, runs: int, rows: int, cols: int) -> torch.Tensor:
    """The way back from `padded`."""
    if matrix.shape == (rows, cols):
        return matrix
    kept = as_bytes(matrix).view(runs, -1, matrix.shape[1])[:, : rows // runs, :cols]
    return kept.contiguous().view(rows, cols).view(matrix.dtype)
