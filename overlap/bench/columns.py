"""The names that --skip and --only take."""

from collections.abc import Collection

from overlap.bench import comparison, peers, training

_COLUMNS = (*comparison.BACKENDS, "collective", *peers.PEERS, *training.OURS, *training.PEERS)
_GROUPS = {"peers": (*peers.PEERS, *training.PEERS), "compiled": training.COMPILED}
NAMES = tuple(dict.fromkeys((*_COLUMNS, *_GROUPS)))


def _expanded(names: Collection[str]) -> set[str]:
    return {column for name in names for column in _GROUPS.get(name, [name])}


def left_out(skip: Collection[str], only: Collection[str]) -> set[str]:
    return set(_COLUMNS) - _expanded(only or _COLUMNS) | _expanded(skip)
