"""Turns the sends, products and receipts of one exchange into launches of the fused kernels."""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
import triton.language as tl

from overlap import _C
from overlap.backends.fused.steps import Gemm, Room, Send, Total
from overlap.backends.slots import Part
from overlap.comm.link import Link
from overlap.hardware import hardware_of
from overlap.kernels import fused, loader
from overlap.kernels.codec import encoding
from overlap.kernels.messages import Ends, Incoming, Outgoing, Sum
from overlap.kernels.tma import Tiled
from overlap.layouts import ALIGNMENT, ceil_div, round_up
from overlap.matmul.route import Kernel, Route
from overlap.matmul.tiles import DEPTH_BYTES, Tile, tile_count, tile_for
from overlap.plan.matrix import Matrix

RELAY_WARPS = 8
# In bytes. Longer spans would leave blocks idle at the end.
SPAN_UNIT, LONGEST_SPAN = 2**11, 2**17
_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class _Launch(NamedTuple):
    sends: Sequence[Send] = ()
    gemm: Gemm | None = None
    parts: Sequence[Part] = ()
    total: Total | None = None
    announces: bool = False


def _address(matrix: Matrix | None) -> loader.Long:
    return matrix.address if matrix else 0


def _layout(matrix: Matrix, rows: int, cols: int) -> Tiled:
    if not matrix.row_major:
        return _layout(matrix.t(), cols, rows)
    return Tiled(matrix.dtype, matrix.rows, matrix.cols, matrix.pitch, (rows, cols))


class Launcher:
    """Without a link it serves a single rank."""

    def __init__(
        self,
        device: torch.device,
        room: Room,
        link: Link | None = None,
        signature: int = 0,
        route: Route | None = None,
        tile: str = "auto",
    ) -> None:
        self._device, self._room, self._route, self._tile = device, room, route, tile
        self._ends = Ends()
        if link:
            rank, places = link.team.rank, (link.slot(0), link.slot_bytes, link.routes)
            faults = _C.fault_words(signature, rank)
            control = link.transport.control
            self._ends = Ends(link.team.size, rank, control, *places, signature, *faults)

    def works(
        self,
        sends: Sequence[Send] = (),
        gemms: Sequence[Gemm] = (),
        parts: Sequence[Part] = (),
        total: Total | None = None,
        closes: bool = True,
    ) -> list[_C.Work]:
        """In that order. A launch has room for two sends, a product, two parts and the total."""
        launches = [_Launch(pair) for pair in batched(sends, 2)] or [_Launch()]
        launches[-1] = launches[-1]._replace(announces=bool(sends), gemm=next(iter(gemms), None))
        launches += [_Launch(gemm=gemm) for gemm in gemms[1:]]
        first, *others = [*batched([part for part in parts if part.whole], 2)] or [()]
        launches[-1] = launches[-1]._replace(parts=first, total=total)
        launches += [_Launch(parts=pair) for pair in others]
        return [self._work(each, closes and each is launches[-1]) for each in launches]

    def signals_per_chunk(self, gemm: Gemm) -> int:
        tile, blocks = self._grid(gemm)
        run, _, n, k = self._shape(gemm)
        return min(blocks, tile_count(tile, (run, gemm.runs, n, k))) * tile.warps

    def _shape(self, gemm: Gemm) -> tuple[int, int, int, int]:
        return gemm.out.rows, gemm.runs * self._ends.size, gemm.out.cols, gemm.a.values.cols

    def _grid(self, gemm: Gemm) -> tuple[Tile, int]:
        assert self._route is not None
        shape, (sms, _, packs) = self._shape(gemm), self._room
        tile = tile_for(self._route, shape, sms, self._tile)
        # Blocks without a tile still send and sum.
        most = sms * tile.per_sm if packs else sms
        return tile, min(most, max(tile_count(tile, shape), sms))

    def _work(self, launch: _Launch, closes: bool) -> _C.Work:
        ends = self._ends._replace(announces=int(launch.announces), closes=int(closes))
        gemm, total, size = launch.gemm, launch.total, self._ends.size
        sent = sum(send.rows.nbytes for send in launch.sends)
        unloaded = sum(part.shard.nbytes for part in launch.parts) * size
        tile, blocks = self._grid(gemm) if gemm else (None, self._room.relay_blocks)
        warps = tile.warps if tile else RELAY_WARPS

        def span(nbytes: int) -> int:
            rounds = max(1, ceil_div(nbytes, blocks * LONGEST_SPAN))
            return round_up(max(1, ceil_div(nbytes, blocks * rounds)), SPAN_UNIT)

        outgoing = [self._outgoing(each, span(sent)) for each in launch.sends]
        incoming = [self._incoming(each, span(unloaded)) for each in launch.parts]
        summing, dtype = Sum(), total.out.dtype if total else torch.bfloat16
        if total:
            nbytes = span(total.out.nbytes)
            summing = self._sum(total, nbytes // dtype.itemsize)
        before: list[Any] = [ends, *[*outgoing, Outgoing(), Outgoing()][:2]]
        after = [*[*incoming, Incoming(), Incoming()][:2], summing]
        if gemm and tile:
            return self._gemm_work(gemm, tile, blocks, before, after)
        sending = sum(each.spans for each in outgoing)
        unloading = sum(each.spans * each.runs for each in incoming) * size
        blocks = min(blocks, max(1, sending, unloading, summing.spans))
        width = ALIGNMENT // dtype.itemsize
        width = width if not total or total.out.cols % width == 0 else 1
        constants = {"TYPE": _TYPES[dtype], "WIDTH": width, "WARPS": warps}
        arguments = before + after
        variant = loader.structured_variant(fused.relay, arguments, constants, warps, stages=1)
        return loader.structured_work(self._device, variant, blocks, arguments)

    @staticmethod
    def _outgoing(send: Send, span: int) -> Outgoing:
        nbytes = send.rows.nbytes
        spans = max(1, ceil_div(nbytes, span))  # An empty message still has to be announced.
        return Outgoing(send.rows.address, nbytes * send.scatters, nbytes, send.offset, span, spans)

    @staticmethod
    def _incoming(part: Part, span: int) -> Incoming:
        shard, whole, runs, offset = part
        assert whole is not None
        run_bytes = shard.nbytes // runs
        places = (whole.address, whole.nbytes, shard.address, offset)
        return Incoming(*places, run_bytes, span, ceil_div(run_bytes, span), runs)

    @staticmethod
    def _sum(total: Total, span: int) -> Sum:
        out, own, bias = total
        elements = out.rows * out.cols
        places = (out.address, own.address, _address(bias))
        return Sum(*places, elements, span, ceil_div(elements, span), out.cols)

    def _gemm_work(
        self, gemm: Gemm, tile: Tile, blocks: int, before: Sequence[Any], after: Sequence[Any]
    ) -> _C.Work:
        route, a, b, out = self._route, gemm.a.values, gemm.b.values, gemm.out
        assert route is not None
        depth, pitch = DEPTH_BYTES // a.dtype.itemsize, out.pitch * out.dtype.itemsize
        product = fused.Product(
            gathers=int(gemm.gathers),
            anchor=loader.anchor(self._device),
            a=a.address,
            b=b.address,
            out=0 if gemm.direct else out.address,
            out_bytes=out.nbytes * gemm.runs * self._ends.size if gemm.gathers else 0,
            out_pitch=pitch,
            bias=_address(gemm.bias),
            a_scales=_address(gemm.a.scales),
            b_scales=_address(gemm.b.scales),
            scales_offset=gemm.scales_offset,
            a_rows=a.rows,
            run=out.rows,
            runs=gemm.runs,
            n=out.cols,
            k=a.cols,
        )
        rows, cols = tile.rows, tile.cols
        layouts = [_layout(a, rows, depth), _layout(b, cols, depth), _layout(out, rows, cols // 2)]
        precise = route.kernel is Kernel.FP8 and not route.fast_accum
        encodings = tuple(encoding(each.dtype, self._device) for each in (a, b))
        constants = {
            "ROWS": rows,
            "COLS": cols,
            "DEPTH": depth,
            "A_K_MAJOR": a.row_major,
            "B_K_MAJOR": b.row_major,
            "A_BLOCKS": encodings[0] if route.kernel is Kernel.BLOCK_SCALED else None,
            "B_BLOCKS": encodings[1] if route.kernel is Kernel.BLOCK_SCALED else None,
            "IMPRECISE_DEPTH": depth if precise else None,
            "TYPE": _TYPES[out.dtype],
            "WARPS": tile.warps,
        }
        arguments = [*layouts, *before, product, *after]
        stages = tile.stages(out.dtype.itemsize, hardware_of(self._device))
        variant = loader.structured_variant(fused.fused, arguments, constants, tile.warps, stages)
        return loader.structured_work(self._device, variant, blocks, arguments)
