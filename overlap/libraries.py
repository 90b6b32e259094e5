"""Finds the CUDA libraries, checks their versions and hands them to the extension."""

import ctypes
import importlib.metadata
import re
from collections.abc import Collection
from functools import cache

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

from overlap import _C
from overlap.errors import LibraryError

type Version = tuple[int, int, int]

CUBLASMP_NEEDED: Version = (0, 8, 1)
NCCL_NEEDED: Version = (2, 29, 2)

_TYPE_NAMES = {
    torch.float32: "32F",
    torch.float16: "16F",
    torch.bfloat16: "16BF",
    torch.float8_e4m3fn: "8F_E4M3",
    torch.float8_e5m2: "8F_E5M2",
}


def dotted(version: Version | None) -> str:
    return "none" if version is None else ".".join(map(str, version))


def constant(name: str) -> int:
    """A constant of NVIDIA's headers, as the extension declares it."""
    return _C.CONSTANTS[name]


def data_type(dtype: torch.dtype) -> int:
    return constant(f"CUDA_R_{_TYPE_NAMES[dtype]}")


def compute_type(tf32: bool) -> int:
    return constant("CUBLAS_COMPUTE_32F_FAST_TF32" if tf32 else "CUBLAS_COMPUTE_32F")


def _load(name: str) -> str:
    try:
        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (OSError, RuntimeError) as error:
        raise LibraryError(f"cannot load {name}: {str(error).splitlines()[0]}") from error


def _reported_version(path: str, function: str) -> Version:
    number = ctypes.c_int()
    getattr(ctypes.CDLL(path), function)(ctypes.byref(number))
    return number.value // 10000, number.value // 100 % 100, number.value % 100


def _cuda_major() -> str:
    return (torch.version.cuda or "13").split(".")[0]


def installed_wheels() -> set[str]:
    names = (each.metadata.get("Name") or "" for each in importlib.metadata.distributions())
    return {name.lower().replace("_", "-") for name in names}


def wheel_mix(wheels: Collection[str]) -> str | None:
    """What is wrong, if NVIDIA's wheels for another CUDA than torch's are among `wheels`."""
    own = _cuda_major()
    majors = {
        name: found[1] for name in wheels if (found := re.fullmatch(r"nvidia-.+-cu(\d+)", name))
    }
    if not (foreign := sorted(name for name, major in majors.items() if major != own)):
        return None
    if torch.version.cuda is None and len(set(majors.values())) == 1:
        return None
    twins = [twin for name in foreign if (twin := name.removesuffix(majors[name]) + own) in wheels]
    pins = [f"{twin}=={importlib.metadata.version(twin)}" for twin in twins]
    repair = f" && pip install --force-reinstall --no-deps {' '.join(pins)}" if pins else ""
    return (
        f"MIXED: torch is built for CUDA {own}, and other versions' wheels overwrite its files. "
        f"Run: pip uninstall {' '.join(foreign)}{repair}"
    )


@cache
def load_cuda() -> None:
    _C.load_driver("libcuda.so.1")
    _C.load_cublaslt(_load("cublasLt"))


@cache
def nccl_version() -> Version | None:
    """Of the library that is loaded, which need not be the one that torch was built with."""
    try:
        return _reported_version(_load("nccl"), "ncclGetVersion")
    except LibraryError:
        return None


@cache
def cublasmp_version() -> Version | None:
    try:
        return _reported_version(_load("cublasmp"), "cublasMpGetVersion")
    except LibraryError:
        pass
    # It does not load beside an old NCCL, but its wheel still tells the version.
    try:
        wheel = importlib.metadata.version(f"nvidia-cublasmp-cu{_cuda_major()}")
    except importlib.metadata.PackageNotFoundError:
        return None
    major, minor, patch = map(int, wheel.split(".")[:3])
    return major, minor, patch


def version_refusal(cublasmp: Version | None, nccl: Version | None) -> str | None:
    if cublasmp and nccl and cublasmp >= CUBLASMP_NEEDED and nccl >= NCCL_NEEDED:
        return None
    major = _cuda_major()
    return (
        f"it needs cuBLASMp {dotted(CUBLASMP_NEEDED)} and NCCL {dotted(NCCL_NEEDED)} or later; "
        f"found cuBLASMp {dotted(cublasmp)} and NCCL {dotted(nccl)}. Install them with: "
        f'pip install --no-deps "nvidia-cublasmp-cu{major}>={dotted(CUBLASMP_NEEDED)}" '
        f'"nvidia-nccl-cu{major}>={dotted(NCCL_NEEDED)}"'
    )


@cache
def cublasmp_refusal() -> str | None:
    """Why this process cannot use cuBLASMp. If it can, the extension has bound it."""
    if refusal := version_refusal(cublasmp_version(), nccl_version()):
        return refusal
    try:
        load_cuda()
        _C.load_nccl(_load("nccl"))
        _C.load_cublasmp(_load("cublasmp"))
    except LibraryError as error:
        return str(error)
    return None
