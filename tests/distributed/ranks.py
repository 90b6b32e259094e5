"""Starts ranks on the GPUs that are present, or else on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()
WITH_FUSED = () if ON_GPU else ("tests.interpreter",)  # Goes before the name of a module.
LIMIT_SECONDS = 400 if ON_GPU else 1500  # Eight ranks may have to share two cores.


def run(ranks, *arguments, **environment):
    """Runs Python with `arguments`, which start `ranks` workers."""
    shared = 0 < torch.cuda.device_count() < ranks
    prefix = [ROOT / "launch/share-gpu", str(ranks), str(LIMIT_SECONDS)] if shared else []
    return subprocess.run(
        # Unlike subprocess's own timeout, this also stops the workers.
        [
            "timeout",
            "--verbose",
            "--kill-after=60",
            str(LIMIT_SECONDS + 30),
            *prefix,
            sys.executable,
            *arguments,
        ],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def torchrun(ranks, *arguments, **environment):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return run(ranks, *launcher, f"--nproc-per-node={ranks}", *arguments, **environment)
