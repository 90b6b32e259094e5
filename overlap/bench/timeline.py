"""Records a benchmark's kernels, copies and ranges as a Chrome trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


@contextmanager
def recorded(path: Path | None, device: torch.device) -> Iterator[None]:
    if path is None:
        yield
        return
    on_gpu = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    with profile(activities=[ProfilerActivity.CPU, *on_gpu]) as timeline:
        yield
    timeline.export_chrome_trace(str(path))
    print(f"The timeline is in {path}. The profiler has slowed the calls timed below.")
