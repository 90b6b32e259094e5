"""Reads and writes tuning profiles. Every format that was ever released must stay readable."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple, get_args

import platformdirs
import torch

from overlap.backends.tuning.machine import Machine, Rig
from overlap.comm.operation import Operation
from overlap.errors import OverlapError
from overlap.formats import E4M3, E5M2, PLAIN_TYPES, Format, type_name
from overlap.options import BACKENDS, SCALINGS, Options
from overlap.problem import Problem
from overlap.request import COLLECTIVES

FORMAT = 1
VARIABLE = "OVERLAP_PROFILE"


class ProfileError(OverlapError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"the tuning profile {path} {cause}")


class Kind(NamedTuple):
    """A problem without its rows. It holds nothing in which the ranks of a call may differ."""

    operation: Operation
    a: Format
    b: Format
    out: torch.dtype
    k: int
    widths: tuple[int, ...]
    rebase: bool = False
    own_scales: bool = False


# The winner by kind and by the rows of the whole product, over all ranks.
Winners = dict[Kind, dict[int, Options]]


class Section(NamedTuple):
    machine: Machine
    winners: Winners


def kind_and_rows(problem: Problem, size: int) -> tuple[Kind, int]:
    operation, recipe = problem.operation, problem.recipe
    types = recipe.a, recipe.b, problem.out_dtype
    kind = Kind(operation, *types, problem.k, problem.widths, recipe.rebase, problem.own_scales)
    return kind, problem.rows * (size if operation is Operation.ALL_GATHER else 1)


def profile_path() -> Path | None:
    """None if profiles are turned off."""
    named = os.environ.get(VARIABLE)
    if named is None:
        return platformdirs.user_config_path("overlap") / "profile.json"
    return Path(os.path.expanduser(named)) if named else None


def _format_name(format: Format) -> str:
    return " ".join(filter(None, (format.scaling, type_name(format.dtype))))


_TYPES = {type_name(dtype): dtype for dtype in PLAIN_TYPES}
_FORMATS = {
    _format_name(format): format
    for format in (
        *map(Format, PLAIN_TYPES),
        *(Format(dtype, scaling) for scaling in SCALINGS for dtype in (E4M3, E5M2)),
    )
}
_TYPE_WORDS = {
    bool: "true or false",
    int: "a positive integer",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def _check_type(name: str, value: Any, expected: Any) -> None:
    kinds = get_args(expected) or (expected,)
    if type(value) not in kinds or (type(value) is int and value < 1):
        wanted = " or ".join(_TYPE_WORDS[kind] for kind in kinds)
        raise ValueError(f"{name} is {json.dumps(value):.40}, not {wanted}")


def _object(record: Any, /, **types: Any) -> list[Any]:
    """Its values. An unknown field is an error, since writing the file again would lose it."""
    _check_type("it", record, dict)
    if unknown := sorted(record.keys() - types.keys()):
        raise ValueError(f'the field "{unknown[0]}" is unknown')
    for name, expected in types.items():
        if name not in record:
            raise ValueError(f'the field "{name}" is missing')
        _check_type(f'"{name}"', record[name], expected)
    return [record[name] for name in types]


def _named[Value](what: str, name: Any, known: Mapping[str, Value]) -> Value:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {what} {name!r}: choose from {', '.join(known)}")
    return known[name]


def _each[Value](what: str, records: list[Any], parse: Callable[[Any], Value]) -> list[Value]:
    parsed = []
    for number, record in enumerate(records, 1):
        try:
            parsed.append(parse(record))
        except ValueError as error:
            raise ValueError(f"{what} {number}: {error}") from None
    return parsed


def _parse_backend(record: dict[str, Any]) -> Options:
    default = _named("backend", record.get("name"), BACKENDS)
    # Options that a later release adds take their defaults in an older profile.
    types = {each.name: each.type for each in fields(default)}
    _, *values = _object(asdict(default) | record, name=str, **types)
    return type(default)(*values)


def _parse_entry(record: Any) -> tuple[Kind, int, Options]:
    _check_type("it", record, dict)
    operation, a, b, out, rows, k, widths, rebase, own_scales, backend = _object(
        Kind._field_defaults | record,
        **dict.fromkeys(("operation", "a", "b", "out"), str),
        rows=int,
        k=int,
        widths=list,
        rebase=bool,
        own_scales=bool,
        backend=dict,
    )
    for width in widths:
        _check_type("a width", width, int)
    types = _named("format", a, _FORMATS), _named("format", b, _FORMATS), _named("out", out, _TYPES)
    collective = _named("operation", operation, COLLECTIVES)
    kind = Kind(collective, *types, k, tuple(widths), rebase, own_scales)
    return kind, rows, _parse_backend(backend)


def _parse_section(record: Any) -> Section:
    *rig, versions, entries = _object(
        record, device=str, ranks=int, hosts=int, shared_gpu=bool, versions=dict, entries=list
    )
    for library, version in versions.items():
        _check_type(f"the version of {library}", version, str)
    winners: Winners = {}
    for kind, rows, options in _each("entry", entries, _parse_entry):
        if winners.setdefault(kind, {}).setdefault(rows, options) != options:
            raise ValueError(
                f"two entries name different backends for {kind.operation.title} "
                f"with {rows} rows, k {kind.k} and widths {list(kind.widths)}"
            )
    return Section(Machine(Rig(*rig), versions), winners)


def read(path: Path) -> list[Section] | None:
    """None if there is no such file."""
    try:
        # Given bytes, json finds the encoding and skips a byte order mark.
        document = json.loads(path.read_bytes())
        _check_type("it", document, dict)
        _check_type('"format"', version := document.get("format"), int)
        if version > FORMAT:
            raise ProfileError(
                path, f"has format {version}, from a later release; this one reads up to {FORMAT}"
            )
        _, machines = _object(document, format=int, machines=list)
        return _each("machine", machines, _parse_section)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ProfileError(path, f"cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ProfileError(path, f"is damaged: {error}") from error


def entry_records(winners: Winners) -> list[dict[str, Any]]:
    """In an order that depends on nothing but their contents."""
    ordered = sorted(winners, key=lambda kind: (kind.operation, kind.k, kind.widths, str(kind)))
    return [
        {
            "operation": kind.operation.title,
            "a": _format_name(kind.a),
            "b": _format_name(kind.b),
            "out": type_name(kind.out),
            **{flag: True for flag in Kind._field_defaults if getattr(kind, flag)},
            "rows": rows,
            "k": kind.k,
            "widths": list(kind.widths),
            "backend": {"name": options.name, **asdict(options)},
        }
        for kind in ordered
        for rows, options in sorted(winners[kind].items())
    ]


def merge(path: Path, machine: Machine, winners: Winners) -> None:
    """Adds to the file, or replaces its entries for the same problems. Raises if it is damaged."""
    sections = read(path) or []
    section = next((each for each in sections if each.machine == machine), None)
    if section is None:
        sections.append(section := Section(machine, {}))
    for kind, by_rows in winners.items():
        section.winners.setdefault(kind, {}).update(by_rows)
    machines = [
        {**rig._asdict(), "versions": versions, "entries": entry_records(known)}
        for (rig, versions), known in sections
    ]
    try:
        _replace(path, json.dumps({"format": FORMAT, "machines": machines}, indent=1) + "\n")
    except OSError as error:
        raise ProfileError(path, f"cannot be written: {error.strerror}") from error


def _replace(path: Path, text: str) -> None:
    """A reader sees the old contents or the new. A symbolic link and the permissions stay."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
