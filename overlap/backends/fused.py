"""The "fused" backend: one persistent GEMM on the ring's buffers and flags."""

import torch

from overlap.backends.ring import RingBackend
from overlap.comm.team import Team


class FusedBackend(RingBackend):
    @staticmethod
    def refusal(team: Team, device: torch.device) -> str | None:
        return "it needs GPUs of compute capability 9.0 or later"
