"""Per-call choices."""

import operator
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, ClassVar, Self

import torch

from overlap.formats import E4M3, E5M2, check_fp8

CUBLASMP_ALGORITHMS = ("default", "split_p2p", "split_multicast", "no_overlap", "fused")
TRANSPORTS = ("kernel", "copies")
TILES = ("128x256", "64x256", "128x128", "64x128")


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
class Fused:
    """One persistent GEMM on the ring's buffers.

    Messages leave from inside the "kernel", or as "copies" on the copy engines. `tile` is the rows
    and columns of the result that one block of threads computes at a time.
    """

    transport: str = "auto"
    tile: str = "auto"
    name: ClassVar[str] = "fused"

    def __post_init__(self) -> None:
        for field, known in (("transport", TRANSPORTS), ("tile", TILES)):
            if (value := getattr(self, field)) not in ("auto", *known):
                raise ValueError(f"unknown {field} {value!r}: choose from auto, {', '.join(known)}")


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
    """torch.distributed's collectives and local GEMMs.

    With one chunk they run one after the other. With more, each chunk travels beside the next
    one's GEMM. "auto" takes several only where ranks cannot map each other's memory.
    """

    chunks: int | str = "auto"
    name: ClassVar[str] = "torch"

    def __post_init__(self) -> None:
        if self.chunks != "auto" and (type(self.chunks) is not int or self.chunks < 1):
            raise ValueError(f'Torch(chunks={self.chunks!r}): pass a positive integer or "auto"')


Options = Fused | Ring | CublasMp | Torch
BACKENDS: dict[str, Options] = {each.name: each for each in (Fused(), Ring(), CublasMp(), Torch())}


def backend_options(backend: object) -> Options | None:
    """The options that a `backend` argument stands for; None for "auto"."""
    if isinstance(backend, (Fused, Ring, CublasMp, Torch)):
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
    gradient_dtype: torch.dtype = E5M2
    name: ClassVar[str] = "fp8"

    def __post_init__(self) -> None:
        check_fp8(self.dtype)
        check_fp8(self.gradient_dtype)

    def for_gradients(self) -> Self:
        return replace(self, fast_accum=False, dtype=self.gradient_dtype)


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

    def for_gradients(self) -> Self:
        return replace(self, fast_accum=False)


Scaling = FP8 | MXFP8
SCALINGS: dict[str, Scaling] = {options.name: options for options in (FP8(), MXFP8())}


def scaling_options(scaling: object) -> Scaling:
    if isinstance(scaling, (FP8, MXFP8)):
        return scaling
    if not isinstance(scaling, str):
        raise TypeError(
            f"scaling is {scaling!r}: pass a name, or an options object such as overlap.MXFP8()"
        )
    if scaling not in SCALINGS:
        raise ValueError(f"unknown scaling {scaling!r}: choose from {', '.join(SCALINGS)}")
    return SCALINGS[scaling]


def check_choices(backend: object, scaling: object) -> None:
    backend_options(backend)
    if scaling is not None:
        scaling_options(scaling)


def to_text(options: Options | Scaling | None) -> str:
    """The form in which options pass through a torch operator."""
    if options is None:
        return ""
    values = [getattr(options, each.name) for each in fields(options)]
    # torch.compile may have made an integer symbolic.
    words = [str(operator.index(value) if type(value) is int else value) for value in values]
    return " ".join([options.name, *words])


@cache
def from_text(text: str) -> Any:
    if not text:
        return None
    name, *words = text.split()
    known = {str(value): value for value in (False, True, E4M3, E5M2)}
    values = [int(word) if word.isdigit() else known.get(word, word) for word in words]
    kind: Any = type({**BACKENDS, **SCALINGS}[name])
    return kind(*values)
