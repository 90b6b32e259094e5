from enum import IntEnum


class Operation(IntEnum):
    """What a message belongs to. It is the low bits of a signature, so that a fault can name it."""

    ALL_GATHER = 1
    REDUCE_SCATTER = 2
    ALL_REDUCE = 3
    GROWTH = 4
    SHARE_AMAX = 5
    BULK_GATHER = 6
    BULK_SCATTER = 7

    @property
    def title(self) -> str:
        return _TITLES[self]


_TITLES = {
    Operation.ALL_GATHER: "all_gather_gemm",
    Operation.REDUCE_SCATTER: "gemm_reduce_scatter",
    Operation.ALL_REDUCE: "gemm_all_reduce",
    Operation.GROWTH: "the growth of the workspace",
    Operation.SHARE_AMAX: "all_gather_gemm (sharing amax)",
    Operation.BULK_GATHER: "the all-gather of a backward pass",
    Operation.BULK_SCATTER: "the reduce-scatter of a backward pass",
}
