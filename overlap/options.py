"""Per-call choices."""

from dataclasses import dataclass
from typing import ClassVar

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
