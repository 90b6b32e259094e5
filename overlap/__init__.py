"""Hide tensor-parallel communication behind GEMMs."""

from importlib import import_module
from typing import Any

from overlap import nn
from overlap.backends.choice import Explanation
from overlap.backends.tuning.profile import ProfileWarning
from overlap.control import close, configure, explain, reserve, synchronize
from overlap.errors import LibraryError, OverlapError, PeerError, UnsupportedError, WorkspaceError
from overlap.launchers import init
from overlap.ops import all_gather_gemm, gemm, gemm_all_reduce, gemm_reduce_scatter
from overlap.options import FP8, MXFP8, CublasMp, Fused, Ring, Torch
from overlap.quant.quantize import quantize
from overlap.quant.tensor import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "FP8",
    "MXFP8",
    "CublasMp",
    "Explanation",
    "Fused",
    "LibraryError",
    "OverlapError",
    "PeerError",
    "ProfileWarning",
    "QuantizedTensor",
    "Ring",
    "Torch",
    "UnsupportedError",
    "WorkspaceError",
    "all_gather_gemm",
    "close",
    "configure",
    "explain",
    "gemm",
    "gemm_all_reduce",
    "gemm_reduce_scatter",
    "init",
    "nn",
    "quantize",
    "reserve",
    "synchronize",
]


def __getattr__(name: str) -> Any:
    """These are slow to import, or need an optional package."""
    if name == "parallelize":
        return import_module("overlap.huggingface.parallelize").parallelize
    if name in ("dtensor", "megatron"):
        return import_module(f"overlap.{name}")
    raise AttributeError(f"module 'overlap' has no attribute {name!r}")
