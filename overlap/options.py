"""Per-call choices."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from overlap.formats import E4M3, check_fp8

CUBLASMP_ALGORITHMS = ("default", "split_p2p", "split_multicast", "no_overlap", "fused")


@dataclass(frozen=True)
class Ring:
    """The userbuffers-style ring.

    With `streams=2` each chunk's GEMM may start while the one before is draining.
    """

    streams: int = 2
    name: ClassVar[str] = "ring"

    def __post_init__(self) -> None:
        if self.streams not in (1, 2):
            raise ValueError(f"Ring(streams={self.streams!r}): streams must be 1 or 2")


@dataclass(frozen=True)
class CublasMp:
    """NVIDIA's cuBLASMp. Any algorithm but "default", the library's own choice, runs or raises."""

    algorithm: str = "default"
    name: ClassVar[str] = "cublasmp"

    def __post_init__(self) -> None:
        if self.algorithm not in CUBLASMP_ALGORITHMS:
            raise ValueError(
                f"unknown cuBLASMp algorithm {self.algorithm!r}: "
                f"choose from {', '.join(CUBLASMP_ALGORITHMS)}"
            )


@dataclass(frozen=True)
class Torch:
    """A torch.distributed collective and a local GEMM, one after the other."""

    name: ClassVar[str] = "torch"


Options = Ring | CublasMp | Torch
BACKENDS: dict[str, Options] = {options.name: options for options in (Ring(), CublasMp(), Torch())}


def backend_options(backend: object) -> Options | None:
    """The options that a `backend` argument stands for; None for "auto"."""
    if isinstance(backend, Options):
        return backend
    if not isinstance(backend, str):
        raise TypeError(
            f"backend is {backend!r}: pass a name, or an options object such as overlap.Ring()"
        )
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: choose from auto, {', '.join(BACKENDS)}")
    return BACKENDS.get(backend)


@dataclass(frozen=True)
class FP8:
    """One scale per tensor, from its largest finite magnitude.

    `fast_accum` lets Ada and Hopper accumulate in fewer bits, which is faster and less accurate.
    """

    fast_accum: bool = False
    dtype: torch.dtype = E4M3
    name: ClassVar[str] = "fp8"

    def __post_init__(self) -> None:
        check_fp8(self.dtype)


@dataclass(frozen=True)
class MXFP8:
    """One power-of-two scale per 32 elements along the summed dimension.

    `rounding="floor"` is the OCP rule, which may clip a block's largest element. On Hopper,
    `rebase` moves each row onto one scale to multiply at the FP8 rate, which is not exact;
    `fast_accum` then applies as it does for FP8.
    """

    rounding: str = "ceil"
    rebase: bool = False
    fast_accum: bool = False
    dtype: torch.dtype = E4M3
    name: ClassVar[str] = "mxfp8"

    def __post_init__(self) -> None:
        check_fp8(self.dtype)
        if self.rounding not in ("ceil", "floor"):
            raise ValueError(f"unknown rounding {self.rounding!r}: choose from ceil, floor")


Scaling = FP8 | MXFP8
SCALINGS: dict[str, Scaling] = {options.name: options for options in (FP8(), MXFP8())}


def scaling_options(scaling: object) -> Scaling:
    if isinstance(scaling, Scaling):
        return scaling
    if not isinstance(scaling, str):
        raise TypeError(
            f"scaling is {scaling!r}: pass a name, or an options object such as overlap.MXFP8()"
        )
    if scaling not in SCALINGS:
        raise ValueError(f"unknown scaling {scaling!r}: choose from {', '.join(SCALINGS)}")
    return SCALINGS[scaling]
