"""The extension declares NVIDIA's functions itself. This holds it to the real ones."""

import re
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest

from overlap.libraries import CUBLASMP_NEEDED, dotted
from tests.doubles import declared_functions

HERE = Path(__file__).parent
INSTALLED = Path(sysconfig.get_path("purelib"))
HEADERS = ("cuda.h", "cublasLt.h", "nccl.h", "cublasmp.h", "crt/host_defines.h", "nv/target")
CUDA_12 = [
    f"nvidia-{name}-cu12" for name in ("cublas", "nccl", "cuda-runtime", "cuda-nvcc", "cuda-cccl")
]
EDGES = {"oldest": f"=={dotted(CUBLASMP_NEEDED)}.*", "newest": ""}


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    @cache
    def unpacked(*requirements):
        folder = tmp_path_factory.mktemp("wheels")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, *requirements], check=True)
        return folder

    return unpacked


def compile_check(*sites, flags=()):
    """Headers are looked for in the order of `sites`."""
    folders = [folder for site in sites for folder in sorted(site.glob("nvidia/**/include"))]
    folders = [folder for folder in folders if "include" not in folder.parent.parts]
    if missing := [h for h in HEADERS if not any((folder / h).exists() for folder in folders)]:
        pytest.skip(f"the installed wheels lack {', '.join(missing)}")
    includes = [f"-isystem{folder}" for folder in folders]
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{HERE.parent / 'csrc'}", *includes, *flags]
    return subprocess.run([*command, HERE / "abi_check.cpp"], capture_output=True, text=True)


def test_declarations_match_the_headers():
    done = compile_check(INSTALLED)
    assert done.returncode == 0, done.stderr


def test_a_wrong_declaration_is_caught():
    errors = compile_check(INSTALLED, flags=["-DPLANT_MISTAKES"]).stderr
    assert "cuMemcpyAsync" in errors
    assert "CUDA_R_16BF" in errors


@pytest.mark.full
@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("cuda", [12, 13])
def test_declarations_match_every_supported_cublasmp(wheels, cuda, edge):
    others = wheels(*CUDA_12) if cuda == 12 else INSTALLED
    done = compile_check(wheels(f"nvidia-cublasmp-cu{cuda}{EDGES[edge]}"), others)
    assert done.returncode == 0, done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("header", "library", "requirements"),
    [
        ("cublaslt", "cublasLt", CUDA_12),
        ("nccl", "nccl", CUDA_12),
        *(("cublasmp", "cublasmp", [f"nvidia-cublasmp-cu12{pin}"]) for pin in EDGES.values()),
    ],
)
def test_the_cuda_12_libraries_export_what_we_bind(wheels, header, library, requirements):
    declarations = (HERE.parent / f"csrc/abi/{header}.h").read_text()
    bound = [name for name in declared_functions() if f"X({name}," in declarations]
    (path,) = wheels(*requirements).glob(f"nvidia/**/lib{library}.so.*")
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", path], text=True)
    assert len(bound) > 5
    assert not set(bound) - set(re.findall(r" [TW] (\w+)", symbols))
