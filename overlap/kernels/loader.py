"""Compiles kernels and hands them to the extension, which launches them without Python."""

import math
import struct
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from overlap import _C
from overlap.libraries import load_cuda
from overlap.plan.matrix import ABSOLUTE, ALIGNMENT, Matrix

Argument = Matrix | int | float | None

_POINTER_TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


class Variant(NamedTuple):
    """One compilation of a kernel. Sizes are never part of it, only what divides them."""

    function: Any
    types: tuple[tuple[str, str], ...]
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
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@cache
def load(device: torch.device, variant: Variant) -> _C.Kernel:
    load_cuda()
    major, minor = torch.cuda.get_device_capability(device)
    compiled = variant.compile(10 * major + minor)
    about = compiled.metadata
    assert about.global_scratch_size == 0, "the extension passes no scratch memory"
    cubin = compiled.asm["cubin"]
    return _C.Kernel(device.index, cubin, about.name, 32 * about.num_warps, about.shared)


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
    return _C.KernelWork(load(device, variant), (programs, 1, 1), [*map(_word, given.values())])
