"""The library's state for one process group."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group

from overlap.comm.meeting import Absence, Meeting
from overlap.comm.operation import Operation
from overlap.errors import PeerError
from overlap.plan.tape import Tapes


class Resource:
    """Something that a team keeps until it is closed."""

    def __init__(self, team: "Team", device: torch.device) -> None:
        self.team, self.device = team, device

    def raise_fault(self) -> None:
        """Raises what has gone wrong so far, without waiting."""

    def set_timeout(self, seconds: float) -> None:
        pass

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        """Collective. What a rank can free alone is freed by dropping the resource."""

    def abandon(self) -> None:
        """Takes the place of `close` once the process group is gone. No peer is involved."""


class Team:
    def __init__(
        self, group: Any, store: dist.Store, ranks: list[int], rank: int, timeout: float
    ) -> None:
        # A strong reference would keep a destroyed group, and so our buffers, alive.
        self._group = weakref.ref(group)
        weakref.finalize(group, self._abandon).atexit = False
        self._meeting = Meeting(store, rank, len(ranks))
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self.timeout = timeout
        self._reset()

    def _reset(self) -> None:
        self._meeting.adjourn()
        self.operation: Operation | None = None  # The latest that was planned, for errors to name.
        self._fault: PeerError | None = None
        self._known: dict[Hashable, Any] = {}
        self.resources: list[Resource] = []
        self.tapes = Tapes()

    @property
    def group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup | None = self._group()
        assert group is not None
        return group

    def once[Value](self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` gave the first time, until the team is closed."""
        if key not in self._known:
            made = self._known[key] = make()
            if isinstance(made, Resource):
                self.resources.append(made)
        value: Value = self._known[key]
        return value

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's `value`, which must be JSON. It is also a barrier."""
        during = f"in {self.operation.title}, " if self.operation else ""
        try:
            answers = self._meeting.exchange([topic, value], self.timeout)
        except Absence as absence:
            names = ", ".join(str(self.ranks[rank]) for rank in absence.args)
            late = f"rank {names} did not join in {topic} within {self.timeout:g} s"
            raise self.fail(during + late) from None
        except dist.DistError as error:
            lost = f"the store was lost while {topic}: its host, usually rank 0, has exited"
            raise self.fail(during + lost) from error
        for rank, (theirs, _) in zip(self.ranks, answers, strict=True):
            if theirs != topic:
                raise self.fail(f"{during}this rank is in {topic}, but rank {rank} is in {theirs}")
        return [answer for _, answer in answers]

    def fail(self, cause: str) -> PeerError:
        """Marks the team as broken, and returns the error to raise."""
        self._fault = self._fault or PeerError(
            f"{cause}. Every rank of a group must make the same calls in the same order. The group "
            "now refuses work; overlap.close(group) on every rank resets it"
        )
        return PeerError(*self._fault.args)

    def raise_fault(self) -> None:
        if self._fault:
            raise PeerError(*self._fault.args)
        for resource in self.resources:
            resource.raise_fault()

    def close(self) -> None:
        resources = self.resources
        for resource in resources:
            resource.synchronize()
        self._reset()
        for resource in resources:
            resource.close()

    def _abandon(self) -> None:
        """Resources refer back to the team, so the garbage collector would free them any time."""
        resources = self.resources
        self._reset()
        for resource in resources:
            resource.abandon()


TEAMS: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()


def _timeout_of(group: dist.ProcessGroup) -> float:
    backend: Any = group._get_backend(group._device_types[0])
    options = getattr(backend, "options", None)  # MPI's groups have none.
    timeout = options._timeout if options else dist.constants.default_pg_timeout
    return float(timeout.total_seconds())


def team_of(group: dist.ProcessGroup | str | None) -> Team:
    if isinstance(group, str):
        try:
            group = _resolve_process_group(GroupName(group))
        except RuntimeError:
            raise ValueError(
                f"no process group has the name {group!r}, or it is destroyed"
            ) from None
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ValueError(
                "there is no process group: start the program with torchrun and call "
                "torch.distributed.init_process_group() first"
            )
    try:
        return TEAMS[group]
    except (KeyError, TypeError):
        pass
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in the group: only its members may make the call")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is a {type(group).__name__}: pass a ProcessGroup, such as mesh.get_group()"
        )
    ranks = dist.get_process_group_ranks(group)
    team = Team(group, group.get_group_store(), ranks, group.rank(), _timeout_of(group))
    return TEAMS.setdefault(group, team)
