"""The shapes that benchmarks run."""

from typing import NamedTuple


class Shape(NamedTuple):
    """One rank's GEMM, with all of the rows."""

    label: str
    operation: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}×{self.n}×{self.k}"

    def sizes(self, ranks: int) -> tuple[int, int, int]:
        return self.m // ranks, self.n, self.k

    @property
    def is_small(self) -> bool:
        """Up to 2048 tokens and a hidden size of 1536, where overheads rule."""
        return self.m <= 2048 and (self.k if self.operation == "ag" else self.n) <= 1536


class Model(NamedTuple):
    tokens: int
    hidden: int
    qkv: int
    mlp_in: int
    mlp_out: int
    head: int

    def shapes(self, ranks: int, tokens: int | None = None) -> list[Shape]:
        m, hidden = (tokens or self.tokens) // ranks * ranks, self.hidden
        return [
            Shape("qkv", "ag", m, self.qkv // ranks, hidden),
            Shape("mlp in", "ag", m, self.mlp_in // ranks, hidden),
            Shape("attention out", "rs", m, hidden, hidden // ranks),
            Shape("mlp out", "rs", m, hidden, self.mlp_out // ranks),
        ]


# Llama's gate and up projections are one GEMM. The "te" models are Transformer Engine's tests.
MODELS = {
    "llama3-8b": Model(4096, 4096, 6144, 28672, 14336, 128),
    "llama3-70b": Model(8192, 8192, 10240, 57344, 28672, 128),
    "te-768": Model(2048, 768, 2304, 3072, 3072, 48),
    "te-1536": Model(2048, 1536, 4608, 6144, 6144, 48),
    "tiny": Model(256, 256, 768, 1024, 512, 32),
}

# A GEMM seven times wider makes up for a link that is seven times slower than NVLink.
WIDENED = [Shape("widened", "ag", 8192, 20480, 4096), Shape("widened", "rs", 8192, 4096, 20480)]
