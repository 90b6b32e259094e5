"""The options by which `bench`, `tune` and `report` name the products to time."""

import argparse
import itertools
import re

import overlap
from overlap.bench.shapes import MODELS, Shape
from overlap.check.precisions import PRECISIONS
from overlap.cli.common import positive, wants_gpu


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x×,][1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"{text} is not MxNxK, such as 4096x3584x4096")
    return tuple(map(int, re.split("[x×,]", text)))


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preset", nargs="+", choices=MODELS, help="default: llama3-8b, or tiny on the CPU"
    )
    parser.add_argument("--tokens", type=positive(int), help="replaces the presets' token count")
    parser.add_argument(
        "--shape", nargs="+", type=_sizes, metavar="MxNxK", help="one rank's GEMM, with all M rows"
    )
    parser.add_argument(
        "--op", nargs="+", choices=("ag", "rs", "ar"), default=["ag", "rs"], help="default: ag rs"
    )
    parser.add_argument(
        "--scaling",
        "--precision",
        nargs="+",
        choices=PRECISIONS,
        default=["bf16"],
        metavar="NAME",
        help=f"default: bf16; any of {', '.join(PRECISIONS)}",
    )
    parser.add_argument("--rounds", type=positive(int), default=7, help="default: 7")


def shapes_for(arguments: argparse.Namespace, ranks: int, default: list[Shape]) -> list[Shape]:
    if (arguments.tokens or ranks) < ranks:
        raise overlap.OverlapError(f"--tokens {arguments.tokens} is too few for {ranks} ranks")
    shapes = [
        shape._replace(label=f"{name} {shape.label}")
        for name in arguments.preset or []
        for shape in MODELS[name].shapes(ranks, arguments.tokens)
    ]
    for operation, (m, n, k) in itertools.product(("ag", "rs"), arguments.shape or []):
        if m % ranks:
            raise overlap.OverlapError(
                f"--shape {m}x{n}x{k}: M must be a multiple of {ranks} ranks"
            )
        shapes.append(Shape("", operation, m, n, k))
    shapes = shapes or default
    shapes = shapes + [
        shape._replace(operation="ar") for shape in shapes if shape.operation == "rs"
    ]
    return [shape for shape in shapes if shape.operation in arguments.op]


def check_shape_arguments(arguments: argparse.Namespace, ranks: int) -> None:
    """It also fills in the default preset."""
    if not arguments.shape and not arguments.preset:
        arguments.preset = ["llama3-8b" if wants_gpu(arguments) else "tiny"]
    shapes_for(arguments, ranks, [])
