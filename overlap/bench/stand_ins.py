"""One real rank on a whole GPU, with stand-in peers in pinned host memory.

The product's own schedule runs on a transport whose messages cross PCIe in both directions, so
copy engines and back-pressure are real.
"""

import torch
import torch.distributed as dist

from overlap import _C
from overlap.backends.tuning.profile import ignore_profile
from overlap.comm.faults import ENTRY_BYTES, Roster
from overlap.comm.link import Link
from overlap.comm.memory import SharedBuffer
from overlap.comm.team import TEAMS, Team
from overlap.comm.topology import Place
from overlap.hardware import hardware_of

RANKS = 8


class SlowLink(Link):
    transport: _C.SlowLinkTransport

    def _connect(self) -> _C.Transport:
        entry = torch.zeros(ENTRY_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._roster = Roster(self.team, SharedBuffer([entry.data_ptr()] * RANKS, entry))
        self._flags = torch.zeros(_C.CONTROL_BYTES, dtype=torch.uint8, device=self.device)
        return _C.SlowLinkTransport(self.team.size, self._flags.data_ptr(), *self._cuda_parts())

    def _meet(self) -> None:
        """The stand-ins are always ready."""

    def _allocate_inbox(self, slot_bytes: int) -> SharedBuffer:
        with_routes = torch.empty(RANKS + 1, slot_bytes, dtype=torch.uint8, device=self.device)
        self.inbox = with_routes[:RANKS]
        self.outbound, self.inbound = (
            torch.empty_like(self.inbox, device="cpu", pin_memory=True) for _ in range(2)
        )
        self.let_cross(slot_bytes)
        peers = [self.outbound.data_ptr()] * (self.team.size - 1)
        return SharedBuffer([self.inbox.data_ptr(), *peers], None)

    def let_cross(self, nbytes: int, both_ways: bool = True) -> None:
        """Only the first `nbytes` of each message cross the link from now on."""
        buffers = (self.outbound.data_ptr(), self.inbound.data_ptr(), self.inbox.data_ptr())
        self.transport.set_route(
            buffers[0], buffers[1], buffers[2], self.inbox.shape[1], nbytes, both_ways
        )


class StandInGroup:
    """Passed as `group`, it looks like separate GPUs of one host, and sends over the slow link.

    Whatever ranks would ask each other is answered here, since the stand-ins never reply.
    """

    def __init__(self, device: torch.device) -> None:
        team = TEAMS[self] = Team(self, dist.HashStore(), list(range(RANKS)), 0, timeout=10)
        gpus = [f"stand-in {rank}" for rank in range(RANKS)]
        here = Place("here", "here", hardware_of(device), reachable_gpus=gpus)
        places = [here._replace(gpu=gpu, gpu_index=index) for index, gpu in enumerate(gpus)]
        team.once(("places", device), lambda: places)
        for name in ("cublasmp", "torch"):
            team.once(("refusal", name, device), lambda: "the stand-in peers do not run NCCL")
        for name in ("ring", "fused"):
            team.once(("refusal", name, device), lambda: None)
        ignore_profile(team, device)
        self.link = team.once(("link", device), lambda: SlowLink(team, device))
