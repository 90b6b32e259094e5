"""Hide tensor-parallel communication behind GEMMs."""

from overlap.backends.choice import Explanation
from overlap.control import close, configure, explain, reserve, synchronize
from overlap.errors import LibraryError, OverlapError, PeerError, UnsupportedError, WorkspaceError
from overlap.ops import all_gather_gemm, gemm, gemm_all_reduce, gemm_reduce_scatter
from overlap.options import CublasMp, Ring

__version__ = "0.1.0"

__all__ = [
    "CublasMp",
    "Explanation",
    "LibraryError",
    "OverlapError",
    "PeerError",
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
    "reserve",
    "synchronize",
]
