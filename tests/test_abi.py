"""The extension declares NVIDIA's functions itself. This holds it to the installed headers."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
HEADERS = ("cuda.h", "cublasLt.h", "nccl.h", "cublasmp.h", "crt/host_defines.h", "nv/target")


def compile_check(*flags):
    folders = sorted(Path(sysconfig.get_path("purelib"), "nvidia").glob("**/include"))
    if missing := [h for h in HEADERS if not any((folder / h).exists() for folder in folders)]:
        pytest.skip(f"the installed wheels lack {', '.join(missing)}")
    includes = [f"-isystem{folder}" for folder in folders]
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{HERE.parent / 'csrc'}", *includes, *flags]
    return subprocess.run([*command, HERE / "abi_check.cpp"], capture_output=True, text=True)


def test_declarations_match_the_headers():
    done = compile_check()
    assert done.returncode == 0, done.stderr


def test_a_wrong_declaration_is_caught():
    errors = compile_check("-DPLANT_MISTAKES").stderr
    assert "cuMemcpyAsync" in errors
    assert "CUDA_R_16BF" in errors
