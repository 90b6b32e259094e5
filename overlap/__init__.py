"""Hide tensor-parallel communication behind GEMMs."""

from overlap.backends.choice import Explanation
from overlap.control import close, configure, explain, reserve, synchronize
from overlap.errors import LibraryError, OverlapError, PeerError, UnsupportedError, WorkspaceError
from overlap.local_gemm import gemm
from overlap.ops import all_gather_gemm, gemm_all_reduce, gemm_reduce_scatter
from overlap.options import FP8, MXFP8, CublasMp, Ring
from overlap.quant.cast import quantize
from overlap.quant.tensor import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "FP8",
    "MXFP8",
    "CublasMp",
    "Explanation",
    "LibraryError",
    "OverlapError",
    "PeerError",
    "QuantizedTensor",
    "Ring",
    "UnsupportedError",
    "WorkspaceError",
    "all_gather_gemm",
    "close",
    "configure",
    "explain",
    "gemm",
    "gemm_all_reduce",
    "gemm_reduce_scatter",
    "quantize",
    "reserve",
    "synchronize",
]
