"""cuBLASMp falls back silently, so its own log is the only proof that it overlaps."""

import re

import pytest
import torch

import overlap
from overlap.libraries import cublasmp_refusal
from overlap.workers import joined
from tests.distributed.ranks import torchrun

CALLS = {
    "AllGather + Matmul": (overlap.all_gather_gemm, (2048, 4096), (14336, 4096)),
    "Matmul + ReduceScatter": (overlap.gemm_reduce_scatter, (4096, 7168), (4096, 7168)),
}


@pytest.mark.gpu
def test_it_takes_the_overlapped_path():
    if refusal := cublasmp_refusal():
        pytest.skip(refusal)
    done = torchrun(2, "-m", __name__, CUBLASMP_LOG_LEVEL="5")
    assert done.returncode == 0, done.stdout[-3000:]
    chosen = re.findall(r"Using (.*)", done.stdout)
    print(*chosen, sep="\n")
    assert not [line for line in chosen if re.search("generic|fallback", line)]
    for name in CALLS:
        assert any(f"SPLIT_P2P {name}" in line for line in chosen), chosen


def main():
    with joined("cuda") as world:
        for function, *shapes in CALLS.values():
            a, weight = (torch.randn(s, dtype=torch.bfloat16, device=world.device) for s in shapes)
            function(a, weight.t(), backend="cublasmp")


if __name__ == "__main__":
    main()
