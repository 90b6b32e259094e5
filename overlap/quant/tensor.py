"""FP8 data with the scales that decode it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from overlap.formats import BLOCK, E8M0, PLAIN_TYPES, Format, check_fp8, type_name
from overlap.layouts import as_rows, ceil_div
from overlap.quant import reference


class Copy(NamedTuple):
    """The tensor in one orientation.

    `dim` is -1 or -2: where MXFP8 blocks run, or where per-tensor data is contiguous.
    """

    dim: int
    data: Tensor
    scales: Tensor
    swizzled: Tensor | None = None

    def t(self) -> "Copy":
        return Copy(-3 - self.dim, self.data.t(), self.scales.t(), self.swizzled)


def orientation(dim: object, dimensions: int) -> int:
    """`dim` as -1 or -2."""
    if not isinstance(dim, int):
        raise TypeError(f"dim is {dim!r}: pass an integer")
    if not -dimensions <= dim < dimensions:
        raise ValueError(f"dim={dim} does not exist in a tensor of {dimensions} dimensions")
    if dim not in (-1, dimensions - 1) and dimensions > 2:
        raise ValueError(
            f"dim={dim} of {dimensions} dimensions: only a matrix can be quantised along another "
            "dimension than the last. Flatten the tensor to two dimensions first"
        )
    return dim % dimensions - dimensions


def _checked_scales(data: Tensor, scales: Tensor, dim: int) -> Tensor:
    if scales.device != data.device:
        raise ValueError(f"scales are on {scales.device} but data is on {data.device}: move one")
    if scales.dtype == torch.float32:
        if scales.numel() == 1:
            return scales.reshape(())
        if scales.shape == (*data.shape[:-1], 1):
            return scales
        raise ValueError(
            f"float32 scales have shape {tuple(scales.shape)}: pass one scale, or one per row "
            f"with shape {(*data.shape[:-1], 1)}. MXFP8 scales are {E8M0} or uint8"
        )
    if scales.dtype not in (E8M0, torch.uint8):
        raise TypeError(
            f"scales are {scales.dtype}: pass float32 for per-tensor FP8, "
            f"or {E8M0} or uint8 for MXFP8"
        )
    expected = list(data.shape)
    expected[dim] = ceil_div(expected[dim], BLOCK)
    if list(scales.shape) != expected:
        raise ValueError(
            f"MXFP8 scales have shape {tuple(scales.shape)}, but data of shape {tuple(data.shape)} "
            f"with blocks along dim {dim} needs {tuple(expected)}: one per {BLOCK} elements, "
            "unswizzled and unpadded"
        )
    return scales.view(E8M0)


class QuantizedTensor:
    """FP8 `data` and the `scales` that it is multiplied by when decoded.

    `data` has an FP8 type, or is raw uint8 with its type in `dtype`. One float32 scale makes it
    per-tensor FP8. E8M0 (or uint8) scales make it MXFP8, with blocks along `dim`. Products come
    out in `source_dtype` unless told otherwise.
    """

    __slots__ = ("amax", "copies", "source_dtype")

    copies: Sequence[Copy]
    source_dtype: torch.dtype
    amax: Tensor | None

    def __init__(
        self,
        data: Tensor,
        scales: Tensor | float,
        *,
        dim: int = -1,
        dtype: torch.dtype | None = None,
        source_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"data is a {type(data).__name__}: pass a tensor")
        if data.dtype == torch.uint8 and dtype is None:
            raise TypeError("data is uint8: name its format with dtype=torch.float8_e4m3fn or e5m2")
        check_fp8(dtype or data.dtype)
        if dtype is not None and data.dtype not in (dtype, torch.uint8):
            raise TypeError(f"data is {data.dtype} but dtype is {dtype}: pass uint8 or {dtype}")
        if source_dtype not in PLAIN_TYPES:
            raise TypeError(f"source_dtype is {source_dtype}: pass bfloat16, float16 or float32")
        dim = orientation(dim, data.dim())
        if not isinstance(scales, Tensor):
            scales = torch.full((), scales, dtype=torch.float32, device=data.device)
        checked = _checked_scales(data, scales.detach(), dim)
        self.copies = [Copy(dim, data.detach().view(dtype or data.dtype), checked)]
        self.source_dtype, self.amax = source_dtype, None

    @classmethod
    def of(
        cls, copies: Sequence[Copy], source_dtype: torch.dtype, amax: Tensor | None = None
    ) -> Self:
        """From parts that are known to fit."""
        tensor = cls.__new__(cls)
        tensor.copies, tensor.source_dtype, tensor.amax = copies, source_dtype, amax
        return tensor

    @property
    def data(self) -> Tensor:
        return self.copies[0].data

    @property
    def scales(self) -> Tensor:
        return self.copies[0].scales

    @property
    def swizzled_scales(self) -> Tensor:
        """MXFP8 scales in the tiled layout that cuBLASLt reads."""
        if self.scaling != "mxfp8":
            raise ValueError("only MXFP8 has swizzled scales; this tensor is per-tensor FP8")
        copy = self.copies[0] if self.dims[0] == -1 else self.copies[0].t()
        if copy.swizzled is not None:
            return copy.swizzled
        return reference.swizzle(as_rows(copy.scales))

    @property
    def scaling(self) -> str:
        return "mxfp8" if self.scales.dtype == E8M0 else "fp8"

    @property
    def has_row_scales(self) -> bool:
        """As after gathering per-tensor shards that each had their own scale."""
        return self.scales.dtype != E8M0 and self.scales.dim() > 0

    @property
    def format(self) -> Format:
        return Format(self.dtype, self.scaling)

    @property
    def dims(self) -> tuple[int, ...]:
        """The orientations held. `data` and `scales` are those of the first."""
        return tuple(copy.dim for copy in self.copies)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    def along(self, dim: int) -> Self:
        """Only the orientation along `dim`."""
        wanted = orientation(dim, len(self.shape))
        copies = [copy for copy in self.copies if copy.dim == wanted]
        if not copies:
            raise ValueError(
                f"the tensor was quantised along dim {self.dims[0]}, not {wanted}: "
                "quantise with dim=(-1, -2) to have both"
            )
        return self.of(copies, self.source_dtype, self.amax)

    def t(self) -> Self:
        if len(self.shape) > 2:
            raise ValueError(f"t() needs a matrix, but the shape is {tuple(self.shape)}")
        copies = [copy.t() for copy in self.copies] if len(self.shape) == 2 else self.copies
        return self.of(copies, self.source_dtype, self.amax)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.source_dtype
        wide = torch.promote_types(dtype, torch.float32)
        if self.scaling == "fp8":
            return (self.data.to(wide) * self.scales.to(wide)).to(dtype)
        if self.dims[0] == -2:
            return self.t().dequantize(dtype).t()
        decoded = reference.decode_blocks(as_rows(self.data), as_rows(self.scales), wide)
        return decoded.reshape(self.shape).to(dtype)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.scaling}, {type_name(self.dtype)}, shape={tuple(self.shape)}, "
            f"dims={self.dims}, source_dtype={type_name(self.source_dtype)}, device={self.device})"
        )
