"""Argument checks. They all run before any peer is signalled."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.comm.operation import Operation
from overlap.formats import E4M3, E5M2, PLAIN_TYPES, Format
from overlap.matmul.operand import Input, format_of
from overlap.matmul.route import Recipe
from overlap.options import MXFP8, Scaling, scaling_options
from overlap.problem import Problem
from overlap.quant.tensor import QuantizedTensor
from overlap.request import Operands

_PLAIN_NAMES = "bfloat16, float16 or float32"


class Product(NamedTuple):
    """The checked operands of a local or a collective product."""

    a: Input
    weights: list[Input]
    scaling: Scaling | None
    recipe: Recipe
    source_dtype: torch.dtype  # The result's type unless the call names another.
    device: torch.device
    k: int
    widths: tuple[int, ...]


def _check_kind(name: str, value: object) -> Input:
    if isinstance(value, QuantizedTensor):
        return value
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a tensor")
    if value.is_sparse or hasattr(value, "device_mesh"):
        raise TypeError(
            f"{name} is a {'sparse tensor' if value.is_sparse else 'DTensor'}: pass a dense, local "
            "tensor, such as a DTensor's to_local()"
        )
    return value


def check_kinds(operands: Operands) -> None:
    """What has to hold before autograd or an operator is given the operands."""
    named = [("a", operands.a), *[("b", weight) for weight in operands.weights]]
    addends = [("c", operands.c), *[("bias", bias) for bias in operands.biases]]
    for name, value in named + [(name, value) for name, value in addends if value is not None]:
        checked = _check_kind(name, value)
        wanted = isinstance(checked, Tensor) and checked.requires_grad and torch.is_grad_enabled()
        if wanted and checked.dtype in (E4M3, E5M2):
            raise TypeError(
                f"{name} is {checked.dtype} and requires a gradient, which only plain operands "
                "get: detach it, or pass the original with scaling="
            )


def check_tensor(name: str, given: object, device: torch.device | None = None) -> Input:
    """A bare FP8 tensor counts as quantised with a scale of one."""
    value = _check_kind(name, given)
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device} but a is on {device}: move one of them")
    if isinstance(value, QuantizedTensor):
        return value
    if value.dtype in (E4M3, E5M2):
        return QuantizedTensor(value, 1.0)
    if value.dtype not in PLAIN_TYPES:
        raise TypeError(f"{name} is {value.dtype}: cast it to {_PLAIN_NAMES}")
    return value


def _check_orientation(name: str, operand: Input, summed: int) -> None:
    if isinstance(operand, Tensor) or operand.scaling != "mxfp8" or summed in operand.dims:
        return
    raise ValueError(
        f"{name} has MXFP8 blocks along dim {operand.dims[0]}, but the product sums over its dim "
        f"{summed}: quantise the original with dim={summed}, or with dim=(-1, -2) for both"
    )


def _check_formats(a: Format, b: Format) -> None:
    if a.scaling and b.scaling and a.scaling != b.scaling:
        raise ValueError(
            f"a is {a.scaling} but b is {b.scaling}: per-tensor FP8 and MXFP8 cannot be multiplied "
            "together. Quantise both alike, or leave one plain"
        )


def source_dtype(*operands: Input) -> torch.dtype:
    """That of the first plain operand, or else the one that the first was quantised from."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand.dtype in PLAIN_TYPES:
            return operand.dtype
    first = operands[0]
    return first.source_dtype if isinstance(first, QuantizedTensor) else torch.bfloat16


def check_product(a: object, weights: Sequence[object], scaling: object) -> Product:
    options = None if scaling is None else scaling_options(scaling)
    left = check_tensor("a", a)
    device, shape = left.device, left.shape
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"a is on {device}: move it to a CUDA device or the CPU")
    if not shape:
        raise ValueError("a is a scalar: it needs at least one dimension")
    if not weights:
        raise ValueError("b is an empty list: pass at least one weight")
    _check_orientation("a", left, -1)
    rights = [check_tensor("b", weight, device) for weight in weights]
    a_format, b_format = format_of(left, options), format_of(rights[0], options)
    for right in rights:
        if len(right.shape) not in (1, 2):
            raise ValueError(f"b has shape {tuple(right.shape)}: pass a matrix [k, n] or a vector")
        if right.shape[0] != shape[-1]:
            raise ValueError(
                f"a has shape {tuple(shape)} and b {tuple(right.shape)}: the last size of a must "
                "equal the first of b. For an nn.Linear weight, pass weight.t()"
            )
        _check_orientation("b", right, -len(right.shape))
        if (other := format_of(right, options)) != b_format:
            raise TypeError(f"b mixes {b_format} and {other}: give all weights one format")
    _check_formats(a_format, b_format)
    plain = options is None and isinstance(left, Tensor) and isinstance(rights[0], Tensor)
    if plain and a_format != b_format:
        raise TypeError(f"a is {left.dtype} but b is {rights[0].dtype}: cast one to the other")
    tf32 = (
        torch.float32 in (a_format.dtype, b_format.dtype)
        and device.type == "cuda"
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    fast_accum = options is not None and options.fast_accum
    rebase = isinstance(options, MXFP8) and options.rebase
    recipe = Recipe(a_format, b_format, tf32, fast_accum, rebase)
    widths = tuple([right.shape[1] if len(right.shape) == 2 else 1 for right in rights])
    source = source_dtype(left, rights[0])
    return Product(left, rights, options, recipe, source, device, shape[-1], widths)


def check_bias(bias: object, width: int, device: torch.device) -> Tensor | None:
    if bias is None:
        return None
    checked = check_tensor("bias", bias, device)
    if not isinstance(checked, Tensor):
        raise TypeError(f"bias is {checked.dtype}: cast it to {_PLAIN_NAMES}")
    if checked.shape != (width,):
        raise ValueError(
            f"bias has shape {tuple(checked.shape)}, but the result has {width} columns: "
            f"pass a vector of {width}"
        )
    return checked


def listed_operands(a: object, b: object, bias: Any) -> Operands:
    """Of an all-gather, whose `b` and `bias` may be lists."""
    if not isinstance(b, (list, tuple)):
        return Operands(a, [b], [bias])
    biases = [None] * len(b) if bias is None else bias
    if not isinstance(biases, (list, tuple)) or len(biases) != len(b):
        raise ValueError(
            f"b is a list of {len(b)} weights: bias must be None, or a list with a vector or None "
            "for each"
        )
    return Operands(a, b, biases)


def check_out_dtype(out_dtype: object, product: Product, fp8: bool = False) -> torch.dtype:
    if out_dtype is None:
        return product.source_dtype
    if out_dtype not in PLAIN_TYPES and not (fp8 and out_dtype in (E4M3, E5M2)):
        others = ", or an FP8 type" if fp8 else ". Only gemm has FP8 output"
        raise TypeError(f"out_dtype is {out_dtype!r}: pass {_PLAIN_NAMES}{others}")
    assert isinstance(out_dtype, torch.dtype)
    return out_dtype


def check_collective(
    operation: Operation, product: Product, size: int, out_dtype: object, dim: object
) -> tuple[Problem, tuple[int, ...]]:
    """Also returns the result's dimensions before the last."""
    shape = product.a.shape
    leading, outer = list(shape[:-1]), 1
    if not isinstance(dim, int):
        raise TypeError(f"dim is {dim!r}: pass an integer")
    if operation is not Operation.ALL_REDUCE:
        if not -len(shape) <= dim < len(shape) or dim % len(shape) == len(shape) - 1:
            raise ValueError(
                f"dim={dim} and a has shape {tuple(shape)}: dim must name a dimension of a other "
                "than the last, which is summed over"
            )
        dim %= len(shape)
        outer = math.prod(leading[:dim]) or 1
        if operation is Operation.ALL_GATHER:
            leading[dim] *= size
        elif leading[dim] % size:
            raise ValueError(
                f"a has {leading[dim]} rows along dim {dim}, which {size} ranks cannot share "
                f"equally: pad them to {leading[dim] + -leading[dim] % size}, "
                "or use gemm_all_reduce"
            )
        else:
            leading[dim] //= size
    own_scales = (
        operation is Operation.ALL_GATHER
        and product.recipe.a.scaling == "fp8"
        and isinstance(product.a, QuantizedTensor)
    )
    dtype, rows = check_out_dtype(out_dtype, product), math.prod(shape[:-1])
    problem = Problem(
        operation, product.recipe, dtype, rows, product.k, product.widths, outer, own_scales
    )
    return problem, tuple(leading)
