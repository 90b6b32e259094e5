"""Runs the fused backend on the CPU: `python -m tests.interpreter MODULE [ARGUMENT ...]`.

Triton's interpreter executes the kernels, over the host transport and with real peers. Only the
assembly and the TMA instructions are replaced. Blocks run one after another, so a block that waited
for a sibling's work would time out.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import ctypes
import runpy
import sys
import time

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from overlap import _C
from overlap.backends import solo
from overlap.backends.fused import backend as fused
from overlap.backends.fused import steps as fused_steps
from overlap.backends.linked import LinkedBackend
from overlap.kernels import loader, signals, tma

OFFSETS = _C.CONTROL_OFFSETS
BLOCKS, ANCHOR = 3, 2**46
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def _number(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


def _tensor(data, dtype):
    kind = tl.block_type(dtype, list(data.shape)) if data.ndim > 1 else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def _word(address):
    return ctypes.c_uint32.from_address(address)


def _routed(control, table, step):
    return _word(ctypes.c_uint64.from_address(control + OFFSETS[table] + 8 * step).value)


def await_flags(*operands):
    control, size, flags, first, last, expected, late, wrong, _ = map(_number, operands)
    for step in range(first, last):
        deadline = time.monotonic() + _word(control + OFFSETS["timeout_ms"]).value / 1000
        while (seen := _word(flags + 4 * step).value) != expected % 2**32:
            if _word(control + OFFSETS["fault"]).value:
                break
            if seen or time.monotonic() > deadline:
                for peer in range(size):
                    _routed(control, "fault_route", peer).value = (wrong if seen else late) | step
            time.sleep(0.001)
    return _tensor(np.zeros(1, np.int32), tl.int32)


def announcer(warps):
    def announce(*operands):
        control, size, signature, counter, amount, total = map(_number, operands)
        if amount:
            _word(counter).value += amount * warps
            for step in range(1, size) if _word(counter).value == total else ():
                _word(control + OFFSETS["credit"] + 4 * step).value = 0
                _routed(control, "arrival_route", step).value = signature

    return announce


def _window(layout, distance, row, col):
    """The part of a tile that lies inside its matrix, after TMA's rules are checked."""
    distance, row, col = map(_number, (distance, row, col))
    address = ANCHOR + distance
    size = layout.dtype.itemsize
    assert address % 16 == layout.pitch * size % 16 == col * size % 16 == 0
    rows = max(0, min(layout.tile[0], layout.rows - row))
    cols = max(0, min(layout.tile[1], layout.cols - col))
    if not rows * cols:
        return torch.empty(rows, cols, dtype=layout.dtype)
    start, count = address + (row * layout.pitch + col) * size, (rows - 1) * layout.pitch + cols
    memory = torch.frombuffer(_C.host_bytes(start, count * size), dtype=layout.dtype)
    return memory.as_strided((rows, cols), (layout.pitch, 1))


def load(layout, distance, row, col):
    """As FP32, since the interpreter cannot multiply BF16."""
    inside, tile = _window(layout.value, distance, row, col), torch.zeros(layout.value.tile)
    tile[: inside.shape[0], : inside.shape[1]] = inside.float()
    return _tensor(tile.numpy(), tl.float32)


def store(layout, distance, row, col, tile):
    inside = _window(layout.value, distance, row, col)
    values = torch.from_numpy(np.ascontiguousarray(tile.handle.data)).view(layout.value.dtype)
    inside.copy_(values[: inside.shape[0], : inside.shape[1]])


def convert_float(data, source, target, rounding_mode):
    """The interpreter's own conversion to BF16 truncates."""
    dtypes = {theirs: ours for ours, theirs in TYPES.items()}
    converted = torch.from_numpy(data.copy()).view(dtypes[source]).to(dtypes[target])
    return converted.view(torch.uint8).numpy()


def structured_work(device, variant, programs, arguments):
    def field(value, kind, pointers):
        if isinstance(value, _C.Address):
            value = pointers[value.base] + value.offset
        data = np.array([value], np.int64)
        return (
            _tensor(data, tl.int64) if kind == "i64" else _tensor(data.astype(np.int32), tl.int32)
        )

    def passed(argument, pointers):
        if isinstance(argument, tma.Tiled):
            return tl.constexpr(argument)
        pairs = zip(argument, loader.field_types(type(argument)), strict=True)
        return type(argument)(*(field(value, kind, pointers) for value, kind in pairs))

    def launch(pointers):
        signals.announce = announcer(variant.warps)
        values = [passed(each, pointers) for each in arguments]
        variant.function[(programs,)](*values, **dict(variant.constants))

    return _C.CallbackWork(launch)


def install():
    signals.await_flags, tma.load, tma.store = await_flags, load, store
    signals.drain = signals.fence = lambda: None
    interpreter._convert_float = convert_float
    loader.structured_work, loader.anchor = structured_work, lambda device: ANCHOR
    fused.room_on = solo.room_on = lambda *_, **__: fused_steps.Room(BLOCKS, BLOCKS)
    fused.FusedBackend.refusal = staticmethod(LinkedBackend.refusal)


if __name__ == "__main__":
    install()
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__")
