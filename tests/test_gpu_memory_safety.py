"""The kernels stay inside their tensors, however ragged or large."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import overlap
from overlap.check.stage import LINKED, OPERATIONS, Stage, options_of
from overlap.workers import joined

pytestmark = pytest.mark.gpu
RAGGED_SHAPES = [(1, 1), (37, 75), (96, 160), (129, 264), (160, 2880), (257, 33)]
RAGGED_PRODUCTS = [(37, 72, 104), (150, 264, 72), (37, 53, 75)]


def run_ragged_shapes():
    for (rows, cols), scaling in itertools.product(RAGGED_SHAPES, ("mxfp8", "fp8")):
        x = torch.randn(rows, cols, dtype=torch.bfloat16, device="cuda")
        by_rows, by_columns, _ = (overlap.quantize(x, scaling, dim=d) for d in (1, 0, (0, 1)))
        overlap.gemm(by_rows, by_rows.t(), scaling=overlap.MXFP8(rebase=True))
        overlap.gemm(by_columns.t(), by_columns)
        overlap.gemm(x[:3], by_rows.t(), bias=x[:, 0])
        overlap.gemm(by_columns.t(), x[:, :3])
    torch.cuda.synchronize()


def run_exchanges():
    """Two ranks take turns on the GPU, since the sanitizer does not run under MPS."""
    with joined(None) as world:
        stage = Stage(world, torch.distributed.group.WORLD)
        overlap.configure(timeout=30)
        for name, operation, sizes in itertools.product(LINKED, OPERATIONS, RAGGED_PRODUCTS):
            extra = "gathered" if operation == "ag" else "single"
            stage.check(operation, sizes, options_of(name), extra=extra, bias="bias")


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("function", "ranks"), [("run_ragged_shapes", 1), ("run_exchanges", 2)])
def test_compute_sanitizer_is_clean(function, ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    sanitizer = ["compute-sanitizer", "--report-api-errors=no", sys.executable, "-m", __name__]
    # Without the cache every tensor is an allocation of its own, so any overrun leaves it.
    settings = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES")
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *sanitizer, function],
        cwd=Path(__file__).parents[1],
        env=os.environ | dict.fromkeys(settings, "1"),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert done.stdout.count("ERROR SUMMARY: 0 errors") == ranks, done.stdout[:3000]


@pytest.mark.parametrize("scaling", ["mxfp8", "fp8"])
def test_products_past_two_billion_elements(scaling):
    x = torch.randn(65664, 32768, dtype=torch.bfloat16, device="cuda")
    x[-1, -1], x[-2, 0] = torch.nan, 99
    whole, tail = (overlap.quantize(each, scaling, dim=(1, 0)) for each in (x, x[-128:]))
    ones = torch.ones(32768, 32, dtype=torch.bfloat16, device="cuda")
    for columns in (ones, ones[:, :1]):
        last, alone = overlap.gemm(whole, columns)[-128:], overlap.gemm(tail, columns)
        torch.testing.assert_close(last, alone, equal_nan=True, atol=0.05, rtol=0.02)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
