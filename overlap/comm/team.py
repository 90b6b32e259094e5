"""The library's state for one process group, and the slow, bounded way in which its ranks agree."""

import json
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group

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


class Team:
    def __init__(
        self, group: Any, store: dist.Store, ranks: list[int], rank: int, timeout: float
    ) -> None:
        # A strong reference would keep a destroyed group, and so our buffers, alive.
        self._group = weakref.ref(group)
        self._store = store
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self.timeout = timeout
        self._reset()

    def _reset(self) -> None:
        # The count lives in the store, which may outlive a group of the same name.
        self._prefix = f"overlap/{self._store.add(f'overlap/teams/{self.rank}', 1)}"
        self._round = 0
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
        self._round += 1
        keys = [f"{self._prefix}/{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps([topic, value]))
        start = time.monotonic()
        while not self._store.check(keys):
            waited = time.monotonic() - start
            if waited > self.timeout:
                absent = [r for r, key in enumerate(keys) if not self._store.check([key])]
                names = ", ".join(str(self.ranks[rank]) for rank in absent)
                raise self.fail(f"rank {names} did not join in {topic} within {self.timeout:g} s")
            time.sleep(min(waited / 4, 0.05))
        answers = [json.loads(self._store.get(key)) for key in keys]
        # Everyone is here, so nobody still reads the round before.
        self._store.delete_key(f"{self._prefix}/{self._round - 1}/{self.rank}")
        for rank, (their_topic, _) in zip(self.ranks, answers, strict=True):
            if their_topic != topic:
                raise self.fail(f"this rank is in {topic}, but rank {rank} is in {their_topic}")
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
