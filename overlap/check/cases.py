"""The axes of the matrix, and the cases drawn from them."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from overlap.check.precisions import PRECISIONS
from overlap.options import TILES, TRANSPORTS, Fused, Options, Torch

Axes = Mapping[str, Sequence[str]]
BACKENDS = ("fused", "ring", "cublasmp", "torch", "auto")
FUSED_FORMS = tuple(f"fused_{way}" for way in TRANSPORTS)
FORMS = {"fused": FUSED_FORMS, "torch": ("torch", "torch_pipelined")}
# What a case may name instead of a backend, to force its options.
FORCED: dict[str, Options] = {
    "torch_pipelined": Torch(chunks=3),
    **dict(zip(FUSED_FORMS, map(Fused, TRANSPORTS), strict=True)),
    **{f"fused_{way}_{tile}": Fused(way, tile) for way in TRANSPORTS for tile in TILES},
}

# One rank's rows, n and k.
SHAPES = {
    "aligned": (128, 384, 256),
    "partial_tiles": (160, 80, 96),
    "ragged": (37, 53, 75),
    "few_rows": (2, 272, 2080),
    "few_columns": (96, 3, 160),
    "one": (1, 1, 1),
    "no_rows": (0, 32, 64),
    "no_columns": (16, 0, 64),
    "no_k": (16, 32, 0),
}
# With more tiles than a rank has blocks, so that each block moves from chunk to chunk.
TILED_SHAPES = {"many_tiles": (328, 2320, 272), "wide_rows": (200, 528, 2064)}
EXTRAS = {
    "ag": ("single", "list", "gathered"),
    "rs": ("single",),
    "ar": ("single",),
    "gemm": ("single", "c", "fp32_c", "in_place", "to_e4m3", "to_e5m2_with_c", "to_e4m3_by_amax"),
}
DIFFERENTIATED = (
    *("bf16", "fp16", "fp32", "fp8", "fp8_fast", "mxfp8", "mxfp8_floor", "mxfp8_rebase"),
    *("bf16_e4m3", "fp16_mxe4m3", "e5m2_fp16", "mxe4m3_bf16"),
)
# Most cases take the first value of these, which says most about communication.
RARELY_VARIED = ("group", "mode")


class Case(NamedTuple):
    operation: str
    backend: str
    precision: str = "bf16"
    layout: str = "nt"  # Of a, then of b; "sliced" has gaps and an unaligned start.
    shape: str = "aligned"
    form: str = "matrix"  # Or three dimensions, split along dim0 or dim1.
    bias: str = "no_bias"
    out: str = "out_same"
    extra: str = "single"
    data: str = "normal"
    group: str = "world"
    mode: str = "eager"
    gradients: str = "forward"

    @property
    def name(self) -> str:
        return "-".join(self)

    @property
    def options(self) -> str | Options:
        return FORCED.get(self.backend, self.backend)


class CastCase(NamedTuple):
    """Compares `quantize` with its specification, bit for bit."""

    format: str
    source: str
    dims: str
    shape: str
    rule: str  # The other rule is floor rounding for MXFP8, and a given scale for FP8.

    @property
    def name(self) -> str:
        return "-".join(("quantize", *self))


def pairwise(axes: Axes) -> list[dict[str, str]]:
    """Few rows, in which every two values of different axes meet."""
    chance = random.Random(0)
    missing = dict.fromkeys(
        frozenset({(first, one), (second, other)})
        for first, second in itertools.combinations(sorted(axes, key=lambda a: -len(axes[a])), 2)
        for one, other in itertools.product(axes[first], axes[second])
    )
    rows = []
    while missing:
        row = dict(next(iter(missing)))
        for axis in (axis for axis in axes if axis not in row):
            values = list(axes[axis])
            if axis not in RARELY_VARIED:
                chance.shuffle(values)
            gains = [
                sum(frozenset({(axis, value), had}) in missing for had in row.items())
                for value in values
            ]
            row[axis] = values[gains.index(max(gains))]
        for pair in itertools.combinations(row.items(), 2):
            missing.pop(frozenset(pair), None)
        rows.append(row)
    return rows


def _with_every_value(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    seen: set[tuple[str, str]] = set()
    kept = []
    for row in rows:
        if not seen >= set(row.items()):
            seen.update(row.items())
            kept.append(row)
    return kept


def axes_of(operation: str, on_gpu: bool, ranks: int, forms: Sequence[str] = ()) -> Axes:
    """`forms` of a backend are one more axis."""
    groups = ("world", "subgroup", "alone") if ranks > 2 else ("world", "alone")[:ranks]
    return {
        "precision": tuple(PRECISIONS),
        "layout": ("nt", "nn", "tn", "tt", "sliced"),
        "shape": tuple(SHAPES),
        "form": ("matrix", "dim0", "dim1"),
        "bias": ("no_bias", "bias"),
        "out": ("out_same", "out_fp32", "out_other"),
        "extra": EXTRAS[operation],
        "data": ("normal", "integers"),
        "group": ("alone",) if operation == "gemm" else groups,
        "mode": ("eager", "graph") if on_gpu else ("eager",),
    } | ({"backend": forms} if forms else {})


@cache
def _rows(
    operation: str, on_gpu: bool, ranks: int, exhaustive: bool, forms: Sequence[str]
) -> list[dict[str, str]]:
    axes = axes_of(operation, on_gpu, ranks, forms)
    rows = []
    # Apart, or the many quantised formats would take most pairs of the other axes for themselves.
    for quantised in (False, True):
        names = [name for name, each in PRECISIONS.items() if each.quantised == quantised]
        rows += pairwise({**axes, "precision": names})
    if exhaustive:
        chance, crossed = random.Random(1), ("precision", "layout", "shape")
        for values in itertools.product(*(axes[axis] for axis in crossed)):
            others = {a: v[0] if a in RARELY_VARIED else chance.choice(v) for a, v in axes.items()}
            rows.append(others | dict(zip(crossed, values, strict=True)))
    return rows


@cache
def _backward_rows(
    operation: str, on_gpu: bool, ranks: int, forms: Sequence[str]
) -> list[dict[str, str]]:
    axes = {
        **axes_of(operation, on_gpu, ranks, forms),
        "precision": DIFFERENTIATED,
        "extra": EXTRAS[operation][:3],
        "data": ("normal",),
        "gradients": ("backward", "frozen_input", "frozen_weights"),
    }
    return pairwise(axes)


def _fp8_output_cases() -> Iterator[Case]:
    """Only aligned per-tensor products store FP8 from the GEMM itself, and pairs miss most."""
    precisions = ("fp8", "fp8_fast", "e4m3_e5m2", "e5m2_e4m3")
    extras = ("to_e4m3", "to_e4m3_with_c", "to_e5m2_with_c")
    for precision, extra, bias in itertools.product(precisions, extras, ("no_bias", "bias")):
        yield Case("gemm", "local", precision, bias=bias, extra=extra, group="alone")


def _tile_cases() -> Iterator[Case]:
    """Each transport with each tile, which only a large product would get by itself."""
    axes = {
        "backend": [name for name in FORCED if name.endswith(TILES)],
        "operation": ("ag", "rs", "ar"),
        "precision": ("bf16", "fp8", "fp8_fast", "e4m3_e4m3"),
        "shape": tuple(TILED_SHAPES),
        "form": ("matrix", "dim1"),
        "bias": ("no_bias", "bias"),
        "data": ("normal", "integers"),
    }
    yield from (Case(**row) for row in pairwise(axes))


def _cast_cases() -> Iterator[CastCase]:
    axes = {
        "format": ("e4m3", "e5m2", "mxe4m3", "mxe5m2"),
        "source": ("bf16", "fp16", "fp32"),
        "dims": ("rows", "columns", "both"),
        "shape": ("256x384", "160x2880", "37x75", "129x264", "1x1", "0x32"),
        "rule": ("usual_rule", "other_rule"),
    }
    yield from (CastCase(**row) for row in pairwise(axes))
    # Each of these is compiled apart, so a compiler's fault may hide in any one.
    for kernel in itertools.product(axes["format"], axes["source"], axes["dims"], axes["rule"]):
        yield CastCase(*kernel[:3], "256x384", kernel[3])


def all_cases(on_gpu: bool, ranks: int, exhaustive: bool = False) -> list[Case | CastCase]:
    """With `exhaustive`, also every precision in every layout and shape."""
    # On the CPU, `quantize` is its specification.
    cases: list[Case | CastCase] = [*_cast_cases()] if on_gpu else []
    cases += _fp8_output_cases()
    cases += _tile_cases()
    for backend, operation in [("local", "gemm"), *itertools.product(BACKENDS, ("ag", "rs", "ar"))]:
        forms = FORMS.get(backend, ())
        rows = _rows(operation, on_gpu, ranks, exhaustive, forms)
        rows = rows + _backward_rows(operation, on_gpu, ranks, forms)
        rows = _with_every_value(rows) if backend == "auto" else rows  # It runs one of the others.
        cases += [Case(**{"operation": operation, "backend": backend, **row}) for row in rows]
    return list(dict.fromkeys(cases))
