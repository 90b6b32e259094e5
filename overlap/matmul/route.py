"""Chooses the kernel for a product from its formats, its shape and the hardware."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch

from overlap.formats import BLOCK, E4M3, E5M2, PLAIN_TYPES, Format, type_name
from overlap.hardware import Hardware
from overlap.layouts import ALIGNMENT

SKINNY_ROWS = 16


class Recipe(NamedTuple):
    a: Format
    b: Format
    tf32: bool = False
    fast_accum: bool = False
    rebase: bool = False


class Kernel(Enum):
    PLAIN = "{compute} GEMM"
    FP8 = "FP8 GEMM"
    BLOCK_SCALED = "block-scaled FP8 GEMM"
    REBASED = "FP8 GEMM on scales re-based per row"
    DECODED = "{compute} GEMM on decoded operands"
    SKINNY = "{compute} matrix-vector kernel that decodes in registers"


class Route(NamedTuple):
    kernel: Kernel
    compute: torch.dtype  # What FP8 operands are decoded to, where they are.
    tf32: bool = False
    fast_accum: bool = False

    @property
    def on_fp8_cores(self) -> bool:
        return self.kernel in (Kernel.FP8, Kernel.BLOCK_SCALED, Kernel.REBASED)

    def is_emulated_on(self, device: torch.device) -> bool:
        native = self.kernel in (Kernel.FP8, Kernel.BLOCK_SCALED) and device.type == "cuda"
        return self.kernel is not Kernel.PLAIN and not native

    def writes(self, dtype: torch.dtype) -> bool:
        """Whether the GEMM itself can store this plain type."""
        return self.on_fp8_cores or dtype in (self.compute, torch.float32)

    def __str__(self) -> str:
        return self.kernel.value.format(compute="tf32" if self.tf32 else type_name(self.compute))


def _exact_route(recipe: Recipe) -> Route:
    """The one rule: compute in the narrowest type that holds both operands exactly."""
    formats = (recipe.a, recipe.b)
    plain = next((each.dtype for each in formats if not each.scaling), torch.bfloat16)
    if plain == torch.float16 and any(each.scaling == "mxfp8" for each in formats):
        return Route(Kernel.DECODED, torch.float32, tf32=True)  # FP16's digits, BF16's range.
    kernel = Kernel.DECODED if recipe.a.scaling or recipe.b.scaling else Kernel.PLAIN
    return Route(kernel, plain, tf32=recipe.tf32)


def _fp8_kernel(recipe: Recipe, hardware: Hardware, k: int) -> Kernel | None:
    if recipe.a.dtype == recipe.b.dtype == E5M2:
        return None
    if recipe.a.scaling == "fp8":
        return Kernel.FP8 if hardware.fp8 else None
    if hardware.block_scales:
        return Kernel.BLOCK_SCALED if k % BLOCK == 0 else None
    return Kernel.REBASED if recipe.rebase and hardware.row_scales else None


def choose_route(
    recipe: Recipe, hardware: Hardware, rows: int, k: int, widths: Sequence[int]
) -> Route:
    exact = _exact_route(recipe)
    if recipe.a.scaling and recipe.b.scaling:
        aligned = k > 0 and all(size % ALIGNMENT == 0 for size in (k, *widths))
        if aligned and (kernel := _fp8_kernel(recipe, hardware, k)):
            fast_accum = recipe.fast_accum and kernel is not Kernel.BLOCK_SCALED
            return Route(kernel, exact.compute, fast_accum=fast_accum)
    elif exact.kernel is Kernel.DECODED and exact.compute != torch.float32:
        plain_rows = rows if recipe.b.scaling else max(widths)
        if plain_rows <= SKINNY_ROWS:
            return exact._replace(kernel=Kernel.SKINNY)
    return exact


def writes_fp8(route: Route, recipe: Recipe, dtype: torch.dtype) -> bool:
    """Whether the GEMM itself can scale and store this FP8 type."""
    assert dtype not in PLAIN_TYPES
    return route.kernel is Kernel.FP8 and dtype in (E4M3, recipe.a.dtype, recipe.b.dtype)
