"""The slow, bounded way in which ranks agree: through their process group's store."""

import json
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


class Absence(Exception):
    """These ranks of the group did not come in time."""


def _await(absent: Callable[[], list[int]], timeout: float) -> None:
    start = time.monotonic()
    while ranks := absent():
        waited = time.monotonic() - start
        if waited > timeout:
            raise Absence(*ranks)
        time.sleep(min(waited / 4, 0.05))


class Meeting:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._prefix, self._round, self._last_key = "", 0, ""

    def adjourn(self) -> None:
        """The next exchange starts afresh, whatever became of earlier ones."""
        self._prefix = ""

    def _convene(self, timeout: float) -> None:
        """Finds keys that were never used, though the store may hold an earlier group's.

        Each rank draws a token, and posts those that it has seen. No old post has a new token.
        """
        store, own, ranks = self._store, self._rank, range(self._size)
        keys = [f"overlap/tokens/{rank}" for rank in ranks]
        tokens = [uuid.uuid4().hex if rank == own else "" for rank in ranks]

        def absent() -> list[int]:
            nonlocal tokens
            posts = [
                json.loads(store.get(key)) if rank != own and store.check([key]) else tokens
                for rank, key in enumerate(keys)
            ]
            # A group of the same name may have had another size.
            posts = [post if len(post) == self._size else tokens for post in posts]
            tokens = [post[rank] for rank, post in enumerate(posts)]
            store.set(keys[own], json.dumps(tokens))
            silent = [r for r, post in enumerate(posts) if post[own] != tokens[own] or not post[r]]
            return silent or [r for r, post in enumerate(posts) if post != tokens and r != own]

        _await(absent, timeout)
        self._prefix, self._round = f"overlap/{tokens[0]}", 0

    def exchange(self, value: Any, timeout: float) -> list[Any]:
        """Every rank's `value`, which must be JSON. It is also a barrier."""
        if not self._prefix:
            self._convene(timeout)
        self._round += 1
        store, keys = self._store, [f"{self._prefix}/{self._round}/{r}" for r in range(self._size)]
        store.set(keys[self._rank], json.dumps(value))

        def absent() -> list[int]:
            if store.check(keys):
                return []
            return [rank for rank, key in enumerate(keys) if not store.check([key])]

        _await(absent, timeout)
        answers = [json.loads(store.get(key)) for key in keys]
        # Everyone is here, so nobody still reads the round before.
        if self._last_key:
            store.delete_key(self._last_key)
        self._last_key = keys[self._rank]
        return answers
