"""The persistent GEMM that waits for shards or announces chunks, and the same kernel without it."""

from typing import NamedTuple

import triton
import triton.language as tl

from overlap.kernels import messages, signals, tma
from overlap.kernels.codec import BLOCK
from overlap.kernels.flags import PROGRESS
from overlap.kernels.loader import Long
from overlap.kernels.messages import MULTIPLIED, STARTED, Ends, Incoming, Outgoing, Sum

# Row tiles that go across the weight together, and so share it in L2.
GROUP = tl.constexpr(8)


class Product(NamedTuple):
    """One chunk per rank, each of `runs` runs of `run` rows.

    A gather reads this rank's shard and then the slots, and writes `out`. A scatter reads `a`, and
    writes its own chunk last, to slot 0. The others go to the peers, or to `out` if it is given.
    """

    gathers: int
    anchor: Long
    a: Long
    b: Long
    out: Long
    out_bytes: Long
    out_pitch: Long  # In bytes.
    bias: Long
    a_scales: Long
    b_scales: Long
    scales_offset: Long  # In a slot, or 0 if the scales of `a` do not travel.
    a_rows: int
    run: int
    runs: int
    n: int
    k: int


@triton.jit
def _locate(
    index: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first_row = index // (GROUP * col_tiles) * GROUP
    height, rest = tl.minimum(row_tiles - first_row, GROUP), index - first_row * col_tiles
    return first_row + rest % height, rest // height


@triton.jit
def _operand(
    layout: tl.tensor_descriptor,
    distance: tl.tensor,
    row: tl.tensor,
    depth: tl.tensor,
    K_MAJOR: tl.constexpr,
) -> tl.tensor:
    if K_MAJOR:
        tile = tma.load(layout, distance, row, depth)
    else:
        tile = tma.load(layout, distance, depth, row).T
    return tile


@triton.jit
def _block_scales(
    address: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    row = first_row + tl.arange(0, ROWS)[:, None]
    block = depth // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]
    codes = messages.elements_at(address, tl.uint8, 1) + row.to(tl.int64) * (k // BLOCK) + block
    return tl.load(codes, (row < rows) & (block < k // BLOCK), 0)


@triton.jit
def _tensor_scale(address: tl.tensor) -> tl.tensor:
    return tl.load(messages.elements_at(address, tl.float32, 4), address != 0, 1.0)


@triton.jit
def _write(
    layout: tl.tensor_descriptor,
    address: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    tile: tl.tensor,
    product: Product,
    TYPE: tl.constexpr,
) -> None:
    if product.bias != 0:
        at = col + tl.arange(0, tile.shape[1])
        bias = tl.load(messages.elements_at(product.bias, TYPE, 16) + at, at < product.n)
        tile += bias.to(tl.float32)[None, :]
    tma.store(layout, address - product.anchor, row, col, tile.to(TYPE))


@triton.jit
def _multiply(
    a_layout: tl.tensor_descriptor,
    b_layout: tl.tensor_descriptor,
    out_layout: tl.tensor_descriptor,
    ends: Ends,
    product: Product,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    A_K_MAJOR: tl.constexpr,
    B_K_MAJOR: tl.constexpr,
    A_BLOCKS: tl.constexpr,
    B_BLOCKS: tl.constexpr,
    IMPRECISE_DEPTH: tl.constexpr,
    TYPE: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    size, grid, gathers = ends.size, tl.num_programs(0), product.gathers != 0
    run_tiles, col_tiles = tl.cdiv(product.run, ROWS), tl.cdiv(product.n, COLS)
    chunk_tiles = run_tiles * product.runs * col_tiles
    run_bytes = product.run * product.out_pitch
    leaving = tl.where(gathers, 0, (size - 1) * chunk_tiles)
    # Stores that go straight to the peers are announced together, and copies one by one.
    direct = product.out == 0
    signal_total = tl.where(direct, tl.minimum(grid, leaving) * WARPS, 0)

    for tile in tl.range(tl.program_id(0), size * chunk_tiles, grid, flatten=True):
        turn = tile // chunk_tiles
        row_tile, col_tile = _locate(tile - turn * chunk_tiles, run_tiles * product.runs, col_tiles)
        run, row, col = row_tile // run_tiles, row_tile % run_tiles * ROWS, col_tile * COLS
        step = tl.where(gathers, turn, (turn + 1) % size)
        owner = (ends.rank + tl.where(gathers, step, size - step)) % size
        run_in_whole = run * size + owner
        arrives = gathers & (step > 0)
        is_new = arrives & (tile - grid < turn * chunk_tiles)
        shard = messages.slot(ends, step) + messages.await_arrivals(ends, step, step + is_new)
        a = tl.where(arrives, shard, product.a) - product.anchor
        a_row = tl.where(gathers, run, run_in_whole) * product.run + row
        travels = arrives & (product.scales_offset != 0)
        a_scales = tl.where(travels, shard + product.scales_offset, product.a_scales)

        total = tl.zeros((ROWS, COLS), tl.float32)
        for index in range(tl.cdiv(product.k, DEPTH)):
            depth = index * DEPTH
            left = _operand(a_layout, a, a_row, depth, A_K_MAJOR)
            right = _operand(b_layout, product.b - product.anchor, col, depth, B_K_MAJOR).T
            if A_BLOCKS is not None:
                k, n = product.k, product.n
                of_left = _block_scales(a_scales, a_row, product.a_rows, depth, k, ROWS, DEPTH)
                of_right = _block_scales(product.b_scales, col, n, depth, k, COLS, DEPTH)
                total = tl.dot_scaled(left, of_left, A_BLOCKS, right, of_right, B_BLOCKS, total)
            else:
                total = tl.dot(left, right, total, max_num_imprecise_acc=IMPRECISE_DEPTH)

        if A_BLOCKS is None:
            total *= _tensor_scale(a_scales) * _tensor_scale(product.b_scales)
        leaves = tile < leaving
        out = tl.where(
            gathers, product.out + run_in_whole * run_bytes, ends.inbox + run * run_bytes
        )
        if leaves:
            staged = product.out + turn * product.runs * run_bytes
            out = tl.where(direct, messages.destination(ends, step), staged) + run * run_bytes
        out += messages.await_credits(ends, leaves & direct & (tile < grid))
        # In halves, which leaves shared memory for one more stage.
        first, second = total.reshape(ROWS, 2, COLS // 2).permute(0, 2, 1).split()
        _write(out_layout, out, row, col, first, product, TYPE)
        _write(out_layout, out, row, col + COLS // 2, second, product, TYPE)
        signal_end = tl.where(direct, leaving, (turn + 1) * chunk_tiles)
        is_last = (leaves & (tile + grid >= signal_end)).to(tl.int32)
        progress = ends.control + PROGRESS + tl.where(direct, 0, 4 * step)
        signals.announce(ends.control, size, ends.signature, progress, is_last, signal_total)
    signals.drain()


@triton.jit
def fused(
    a_layout: tl.tensor_descriptor,
    b_layout: tl.tensor_descriptor,
    out_layout: tl.tensor_descriptor,
    ends: Ends,
    first_out: Outgoing,
    second_out: Outgoing,
    product: Product,
    first_in: Incoming,
    second_in: Incoming,
    total: Sum,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    A_K_MAJOR: tl.constexpr,
    B_K_MAJOR: tl.constexpr,
    A_BLOCKS: tl.constexpr,
    B_BLOCKS: tl.constexpr,
    IMPRECISE_DEPTH: tl.constexpr,
    TYPE: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """A_BLOCKS and B_BLOCKS are the encodings of operands with block scales, or else None."""
    if total.spans > 0:
        messages.ticket(ends, STARTED)
    messages.send(ends, first_out, second_out, WARPS)
    _multiply(
        a_layout,
        b_layout,
        out_layout,
        ends,
        product,
        ROWS,
        COLS,
        DEPTH,
        A_K_MAJOR,
        B_K_MAJOR,
        A_BLOCKS,
        B_BLOCKS,
        IMPRECISE_DEPTH,
        TYPE,
        WARPS,
    )
    messages.unload(ends, first_in, second_in, WARPS)
    if total.spans > 0:
        tl.debug_barrier()
        multiplied = messages.count(ends, MULTIPLIED, 1) + 1
        # A block that has not started may need our SM. It will see that all have, and sum.
        if messages.count(ends, STARTED, 0) == tl.num_programs(0):
            while multiplied < tl.num_programs(0):
                multiplied = messages.count(ends, MULTIPLIED, 0)
            messages.add_up(ends, total, TYPE, 16 * 8 // TYPE.primitive_bitwidth, WARPS)
    if ends.size > 1:
        sum_bytes = total.elements * (TYPE.primitive_bitwidth // 8)
        outputs = (product.out, first_in.whole, second_in.whole, total.out)
        sizes = (product.out_bytes, first_in.whole_bytes, second_in.whole_bytes, sum_bytes)
        messages.end(ends, outputs, sizes)


@triton.jit
def relay(
    ends: Ends,
    first_out: Outgoing,
    second_out: Outgoing,
    first_in: Incoming,
    second_in: Incoming,
    total: Sum,
    TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    messages.send(ends, first_out, second_out, WARPS)
    messages.unload(ends, first_in, second_in, WARPS)
    if total.spans > 0:
        messages.add_up(ends, total, TYPE, WIDTH, WARPS)
    sum_bytes = total.elements * (TYPE.primitive_bitwidth // 8)
    outputs = (first_in.whole, second_in.whole, total.out)
    messages.end(ends, outputs, (first_in.whole_bytes, second_in.whole_bytes, sum_bytes))
