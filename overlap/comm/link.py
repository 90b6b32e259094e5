"""One rank's end of the ring: a transport, and an inbox with a slot for each step."""

import zlib
from collections.abc import Hashable

import torch

from overlap import _C
from overlap.comm.faults import shared_roster
from overlap.comm.heap import allocate_from_heap
from overlap.comm.memory import SharedBuffer, allocate_on_gpu, allocate_on_host
from overlap.comm.operation import Operation
from overlap.comm.team import Resource, Team
from overlap.comm.topology import HOST, NVSHMEM, memory_kind
from overlap.errors import WorkspaceError
from overlap.layouts import round_up
from overlap.plan.matrix import ABSOLUTE, Matrix
from overlap.plan.program import Builder, PlanCache, Program, is_capturing

SLOT_ALIGNMENT = 256
_LONGEST_TIMEOUT_MS = 2**32 - 1


def refuse_growth_in_graph(device: torch.device) -> None:
    if is_capturing(device):
        raise WorkspaceError(
            "the workspace cannot grow while a CUDA graph is captured: before capturing, make the "
            "same call once, or call overlap.reserve(...)"
        )


def flag_kernels(device: torch.device) -> tuple[_C.Kernel, _C.Kernel]:
    from overlap.kernels import flags, loader

    return loader.load(device, flags.TAKE), loader.load(device, flags.FINISH)


def allocate(team: Team, device: torch.device, nbytes: int) -> SharedBuffer:
    if (kind := memory_kind(device)) == HOST:
        return allocate_on_host(team, nbytes)
    return (allocate_from_heap if kind == NVSHMEM else allocate_on_gpu)(team, device, nbytes)


class Link(Resource):
    def __init__(self, team: Team, device: torch.device) -> None:
        super().__init__(team, device)
        refuse_growth_in_graph(device)
        self.slot_bytes = 0
        self.plans: PlanCache[Program] = PlanCache()  # They hold the inbox's addresses.
        self._control = self._inbox = SharedBuffer([], None)
        self._captured: dict[int, SharedBuffer] = {}
        self.transport = self._connect()
        self.transport.reset()
        self.set_timeout(team.timeout)
        self._meet()

    def _connect(self) -> _C.Transport:
        rank = self.team.rank
        self._roster = shared_roster(self.team, self.device)
        self._control = allocate(self.team, self.device, _C.CONTROL_BYTES)
        controls = self._control.addresses[rank:] + self._control.addresses[:rank]
        if self.device.type != "cuda":
            return _C.HostTransport(rank, controls, self._roster.status)
        return _C.CudaTransport(rank, controls, *self._cuda_parts())

    def _cuda_parts(self) -> tuple[int, int, _C.Kernel, _C.Kernel]:
        kernels = flag_kernels(self.device)
        self.synchronize()  # torch clears new memory on a stream that ours do not wait for.
        return self.device.index, self._roster.status, *kernels

    def _meet(self) -> None:
        """No rank may signal before every rank has reset its flags."""
        self.team.exchange("starting the ring")

    def _allocate_inbox(self, slot_bytes: int) -> SharedBuffer:
        return allocate(self.team, self.device, self.team.size * (slot_bytes + 8))

    def slot(self, step: int) -> int:
        """Where the message of `step` arrives. Nothing arrives in slot 0."""
        return self._inbox.addresses[self.team.rank] + step * self.slot_bytes

    @property
    def routes(self) -> int:
        """Behind the slots lies a table of each step's destination, for kernels that send."""
        return self.slot(self.team.size)

    def destination(self, step: int) -> int:
        receiver = (self.team.rank - step) % self.team.size
        return self._inbox.addresses[receiver] + step * self.slot_bytes

    def in_slot(self, step: int, like: Matrix, offset: int = 0) -> Matrix:
        return Matrix.at(ABSOLUTE, self.slot(step) + offset, like.dtype, like.rows, like.cols)

    def all_slots(self, like: Matrix) -> Matrix:
        stride = self.slot_bytes // like.dtype.itemsize
        return self.in_slot(0, like)._replace(batch=self.team.size, batch_stride=stride)

    def piece(self, step: int, source: Matrix, offset: int = 0) -> _C.Piece:
        return _C.Piece(self.destination(step) + offset, source.address, source.nbytes)

    def signature(self, operation: Operation, description: Hashable) -> int:
        """Equal on ranks that describe a message alike, and never zero."""
        digest = zlib.crc32(repr((description, self.slot_bytes)).encode())
        return digest & ~_C.OPERATION_MASK | operation

    def reserve(self, slot_bytes: int) -> None:
        """Collective if the inbox has to grow."""
        if slot_bytes <= self.slot_bytes and self.slot_bytes:
            return
        refuse_growth_in_graph(self.device)
        self._agree_to_grow(slot_bytes)
        wanted = round_up(max(slot_bytes, self.slot_bytes * 3 // 2, 1), SLOT_ALIGNMENT)
        old = None if self.slot_bytes in self._captured else self._inbox
        self._inbox, self.slot_bytes = self._allocate_inbox(wanted), wanted
        self.plans.clear()
        self.synchronize()
        self.transport.store(self.routes, [*map(self.destination, range(self.team.size))])
        self._meet()
        if old and old.give_back:
            old.give_back()

    def _agree_to_grow(self, slot_bytes: int) -> None:
        """An empty round of the ring. A rank that is in another call faults instead of hanging."""
        nothing: list[list[_C.Work]] = [[]] * self.team.size
        signature = self.signature(Operation.GROWTH, slot_bytes)
        exchange = _C.Exchange(
            _C.ExchangeKind.SCATTER, signature, 1, [], nothing, [[]] * self.team.size, []
        )
        Builder(self.device, ()).finish(_C.Schedule(self.transport, [exchange], []))(())
        self.synchronize()
        if word := self.transport.fault():
            raise self.team.fail(self._roster.describe(word, self.team.operation))

    @property
    def held_bytes(self) -> int:
        """Of the inbox, and of earlier ones that graphs still use."""
        return self.team.size * sum({self.slot_bytes, *self._captured})

    def note_use(self) -> None:
        """A graph keeps the addresses that it captured, so its inbox must outlive any growth."""
        if is_capturing(self.device):
            self._captured[self.slot_bytes] = self._inbox

    def raise_fault(self) -> None:
        if word := self.transport.fault():
            raise self.team.fail(self._roster.describe(word))

    def set_timeout(self, seconds: float) -> None:
        self._roster.set_timeout(seconds)
        self.transport.set_timeout(round(min(max(seconds * 1000, 1), _LONGEST_TIMEOUT_MS)))

    def close(self) -> None:
        if self._control.give_back:
            self.team.exchange("closing the ring")
            inboxes = self._captured | {self.slot_bytes: self._inbox}
            for buffer in (self._control, *inboxes.values()):
                if buffer.give_back:
                    buffer.give_back()
        self.abandon()

    def abandon(self) -> None:
        """Frees memory now. An error's traceback may keep the link until a capture collects it."""
        self.synchronize()
        del self.plans, self.transport, self._roster, self._control, self._inbox, self._captured


def link_of(team: Team, device: torch.device) -> Link:
    return team.once(("link", device), lambda: Link(team, device))
