"""Compiles kernels and hands them to the extension, which launches them without Python."""

import math
import struct
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from overlap import _C
from overlap.kernels.tma import Tiled
from overlap.layouts import ALIGNMENT
from overlap.libraries import load_cuda
from overlap.plan.matrix import ABSOLUTE, Matrix

Argument = Matrix | int | float | None
# A field of 64 bits in a tuple that a kernel takes. A field that is an `int` has 32.
Long = Any  # An int, or an address.

_POINTER_TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


class Variant(NamedTuple):
    """One compilation of a kernel. Sizes are never part of it, only what divides them."""

    function: Any
    types: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[str, object], ...] = ()
    divisors: tuple[tuple[str, int], ...] = ()
    warps: int = 4
    stages: int = 1

    def compile(self, capability: int) -> Any:
        names, types = self.function.arg_names, dict(self.types)
        source = ASTSource(
            self.function,
            {name: types.get(name, "constexpr") for name in names},
            dict(self.constants),
            {(names.index(name),): [["tt.divisibility", by]] for name, by in self.divisors},
        )
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@cache
def _compiled(device: torch.device, variant: Variant) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    return variant.compile(10 * major + minor)


@cache
def load(device: torch.device, variant: Variant, least_shared_bytes: int = 0) -> _C.Kernel:
    load_cuda()
    compiled = _compiled(device, variant)
    about = compiled.metadata
    assert about.global_scratch_size == 0, "the extension passes no scratch memory"
    cubin, shared = compiled.asm["cubin"], max(about.shared, least_shared_bytes)
    return _C.Kernel(device.index, cubin, about.name, 32 * about.num_warps, shared)


def _type(argument: Matrix | int | float) -> str:
    if isinstance(argument, Matrix):
        return _POINTER_TYPES.get(argument.dtype, "*u8")
    return "fp32" if isinstance(argument, float) else "i64"


def _word(argument: Matrix | int | float) -> _C.Address:
    if isinstance(argument, Matrix):
        return argument.address
    if isinstance(argument, float):
        (argument,) = struct.unpack("I", struct.pack("f", argument))
    return _C.Address(ABSOLUTE, int(argument))


def _divisors(arguments: Mapping[str, Matrix | int | float]) -> dict[str, int]:
    """One answer for all, so that a kernel has few variants."""
    offsets = {name: each.offset for name, each in arguments.items() if isinstance(each, Matrix)}
    sizes = {name: each for name, each in arguments.items() if isinstance(each, int)}
    common = math.gcd(ALIGNMENT, *sizes.values())
    if common < 8 or math.gcd(ALIGNMENT, *offsets.values()) < ALIGNMENT:
        return {}
    return dict.fromkeys(offsets, ALIGNMENT) | dict.fromkeys(sizes, common)


def kernel_work(
    device: torch.device,
    function: Any,
    programs: int,
    arguments: Mapping[str, Argument],
    constants: Mapping[str, object],
    aligned: Collection[str] = (),
    warps: int = 4,
    stages: int = 1,
) -> _C.Work:
    """A launch. Accesses are wide if the arguments named in `aligned` all allow it."""
    given = {
        name: value for name in function.arg_names if (value := arguments.get(name)) is not None
    }
    absent = {name: None for name, value in arguments.items() if value is None}
    variant = Variant(
        function,
        tuple((name, _type(value)) for name, value in given.items()),
        tuple({**constants, **absent}.items()),
        tuple(_divisors({name: given[name] for name in aligned if name in given}).items()),
        warps,
        stages,
    )
    words = [*map(_word, given.values())]
    return _C.KernelWork(load(device, variant), (programs, 1, 1), words, {})


@cache
def field_types(kind: Any) -> Any:
    return kind(*("i32" if each is int else "i64" for each in get_type_hints(kind).values()))


def anchor(device: torch.device) -> int:
    load_cuda()
    return _C.tensor_map_anchor(device.index or 0)


def structured_variant(
    function: Any,
    arguments: Sequence[Any],
    constants: Mapping[str, object],
    warps: int,
    stages: int,
) -> Variant:
    """Each argument is a layout or a named tuple. No number makes a new variant."""
    types = []
    for name, argument in zip(function.arg_names, arguments, strict=False):
        kind: Any = type(argument)
        types.append((name, argument.type if kind is Tiled else field_types(kind)))
    return Variant(function, tuple(types), tuple(constants.items()), (), warps, stages)


def structured_work(
    device: torch.device, variant: Variant, programs: int, arguments: Sequence[Any]
) -> _C.Work:
    kernel = load(device, variant)
    boxes = iter(getattr(_compiled(device, variant).metadata, "tensordesc_meta", None) or ())
    words: list[Long] = []
    maps = {}
    for argument in arguments:
        if not isinstance(argument, Tiled):
            words += argument
            continue
        box, itemsize = next(boxes), argument.dtype.itemsize
        shape = (argument.sizes, argument.strides, box["block_size"][::-1])
        maps[len(words)] = _C.TensorMap(device.index or 0, itemsize, *shape, box["swizzle"])
        # Triton follows a map with its sizes and strides, which our kernels do not read.
        words += [0] * (1 + 2 * len(argument.sizes))
    addresses = [each if isinstance(each, _C.Address) else _word(each) for each in words]
    return _C.KernelWork(kernel, (programs, 1, 1), addresses, maps)
