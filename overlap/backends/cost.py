"""Estimates how long each way to run a product takes, in µs. No fact local to a rank enters.

The figures are an H100's, with NVLink as others have measured it. `overlap tune` measures instead.
"""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import torch

from overlap.comm.operation import Operation
from overlap.comm.team import Team
from overlap.comm.topology import places, shares_gpu
from overlap.formats import BLOCK
from overlap.hardware import Hardware, hardware_of
from overlap.layouts import ALIGNMENT
from overlap.matmul.route import Kernel, Route, choose_route
from overlap.matmul.tiles import tile_for, tile_time
from overlap.options import Fused
from overlap.problem import Problem

SMS = 132
FLOPS_PER_SM = 700e6 / SMS  # Per µs, in 16 bits.
FP8_SPEED_UP = 1.8
# Bytes per µs.
HBM, NVLINK_COPIES, NVLINK_STORES = 3e6, 370e3, 343e3
# On the device: a launch, the start of a copy, a round of flags, and a NCCL collective.
LAUNCH, COPY, FLAGS, COLLECTIVE = 4, 4, 8, 25
CHUNK_LOSS, LONGEST_CHUNK_LOSS = 0.06, 20  # To a part-filled wave: as a share, and in µs.
# Ranks on one GPU compete for L2, which blocks miss the more often the further they drift apart.
DRIFT_DEPTH = 80e3
# MPS does not fit all blocks of a half or a quarter of the GPU at once, and their tiles are fixed.
LATE_BLOCKS = 1.5
# On the host: a cuBLASLt call with a relay.
HOST_WHOLE = 60
# On the host, for each rank: a copy with its flag, and a chunk with its wait and events.
HOST_COPY, HOST_CHUNK = 12, 28
# A message beside an independent GEMM is hidden by copies, but up to here is not worth their cost.
SMALL_MESSAGE = 2**20


class Machine(NamedTuple):
    size: int
    shares_gpu: bool

    @property
    def share(self) -> int:
        """How many ranks divide a GPU's SMs and memory bandwidth."""
        return self.size if self.shares_gpu else 1


def machine_of(team: Team, device: torch.device) -> Machine:
    return Machine(team.size, shares_gpu(places(team, device)))


def route_on(hardware: Hardware, problem: Problem, size: int) -> Route:
    """The kernel that multiplies all ranks' rows at once."""
    rows = problem.chunk_rows(size) * size
    return choose_route(problem.recipe, hardware, rows, problem.k, problem.widths)


def whole_route(problem: Problem, size: int, device: torch.device) -> Route:
    return route_on(hardware_of(device), problem, size)


class Form(Enum):
    PERSISTENT = "the persistent GEMM"
    WHOLE = "one cuBLASLt GEMM, before or after the exchange"
    CHUNKS = "one cuBLASLt GEMM for each rank"


class Method(NamedTuple):
    """How "fused" runs a product."""

    transport: str
    form: Form
    tile: str = "auto"


class Costs:
    def __init__(self, problem: Problem, route: Route, machine: Machine) -> None:
        self._problem, self._route, self._machine = problem, route, machine
        self._rows, self._width = problem.chunk_rows(machine.size), sum(problem.widths)
        self._gathers = problem.operation is Operation.ALL_GATHER
        self._trips = 2 if problem.operation is Operation.ALL_REDUCE else 1
        self._message = self._rows * self._width * problem.out_dtype.itemsize
        if self._gathers:
            scales = problem.k // BLOCK if problem.recipe.a.scaling == "mxfp8" else 0
            self._message = self._rows * (problem.k * problem.recipe.a.dtype.itemsize + scales)

    def _streaming(self, nbytes: int) -> float:
        return nbytes * self._machine.share / HBM

    def _library(self, rows: int) -> float:
        rate = FLOPS_PER_SM * SMS / self._machine.share
        rate *= FP8_SPEED_UP if self._route.on_fp8_cores else 1
        weight = self._problem.k * self._width
        reading = self._streaming(weight * self._problem.recipe.b.dtype.itemsize)
        return LAUNCH + max(2 * rows * weight / rate, reading)

    def _persistent(self, name: str) -> float:
        problem, route, (size, _) = self._problem, self._route, self._machine
        run, runs = self._rows // problem.outer, problem.outer * size
        total, sms = 0.0, SMS // self._machine.share
        for width in problem.widths:
            shape = (run, runs, width, problem.k)
            tile = tile_for(route, shape, sms, name)
            total += LAUNCH + tile_time(tile, shape, sms) / FLOPS_PER_SM
        if not self._machine.shares_gpu:
            return total
        return total * (1 + problem.k / DRIFT_DEPTH) * (LATE_BLOCKS if size <= 4 else 1)

    def _transfer(self, rate: float, start: float = 0) -> float:
        """Of one trip."""
        each = self._message / rate
        if self._machine.shares_gpu:
            each = self._streaming(2 * self._message)
        return (self._machine.size - 1) * (each + start)

    def _pass_over_slots(self) -> float:
        return self._streaming((self._machine.size + 1) * self._message)

    def _overlapped(self, gemm: float, host_per_rank: float) -> float:
        size, transfer = self._machine.size, self._transfer(NVLINK_COPIES, COPY)
        # On a shared GPU, copies take SMs from the GEMM.
        both = gemm + transfer if self._machine.shares_gpu else max(gemm, transfer + gemm / size)
        tail = 0 if self._gathers else self._pass_over_slots() + LAUNCH
        device = both + tail + self._trips * 2 * FLAGS + (self._trips - 1) * transfer
        return max(device, self._trips * (size + 1) * host_per_rank)

    def _chunks(self) -> float:
        chunk = self._library(self._rows)
        return self._machine.size * (chunk + LAUNCH + min(CHUNK_LOSS * chunk, LONGEST_CHUNK_LOSS))

    def _whole(self) -> float:
        return self._library(self._machine.size * self._rows)

    def ring(self) -> float:
        return self._overlapped(self._chunks(), HOST_CHUNK)

    def serial(self) -> float:
        return self._whole() + COLLECTIVE + self._trips * self._transfer(NVLINK_STORES)

    def fused(self, method: Method) -> float:
        if method[:2] == ("copies", Form.CHUNKS):
            return self.ring()
        if method.transport == "copies":
            return self._overlapped(self._persistent(method.tile), HOST_COPY)
        moving = self._trips * (self._transfer(NVLINK_STORES) + FLAGS)
        moving += 0 if self._gathers else self._pass_over_slots()
        if method.form is Form.WHOLE:
            unloading = 2 * self._pass_over_slots() if self._gathers else 0
            return max(self._whole() + moving + LAUNCH + unloading, HOST_WHOLE)
        if self._machine.shares_gpu and not self._gathers:
            moving -= self._transfer(NVLINK_STORES)  # The GEMM's own stores are the transfer.
        if method.form is Form.PERSISTENT:
            return self._persistent(method.tile) + moving
        return max(self._chunks() + moving + 2 * LAUNCH, self._machine.size * HOST_CHUNK)


def fits_persistent(problem: Problem, route: Route, size: int) -> bool:
    """Whether the persistent GEMM can multiply this."""
    if route.kernel in (Kernel.REBASED, Kernel.SKINNY) or route.compute.itemsize > 2:
        return False
    gathers = problem.operation is Operation.ALL_GATHER and size > 1
    if gathers and route.kernel is Kernel.DECODED and problem.recipe.a.scaling:
        return False  # Arriving shards would have to be decoded.
    sizes = (problem.k, *problem.widths)
    return problem.rows > 0 and all(each > 0 and 2 * each % ALIGNMENT == 0 for each in sizes)


@lru_cache(maxsize=4096)
def method_for(problem: Problem, route: Route, machine: Machine, options: Fused) -> Method:
    """The cheapest that the options allow. A named tile asks for the persistent GEMM."""
    able = fits_persistent(problem, route, machine.size)
    forms = {
        "kernel": [Form.PERSISTENT] * able,
        "copies": [Form.PERSISTENT if able else Form.CHUNKS],
    }
    if options.tile == "auto" or not able:
        # One cuBLASLt GEMM takes one scale.
        forms["kernel"] += [Form.CHUNKS] if problem.own_scales else [Form.WHOLE, Form.CHUNKS]
    # A shared GPU has no link to hide, and copies beside a persistent GEMM would starve there.
    usual = ["kernel"] if machine.shares_gpu else ["kernel", "copies"]
    transports = usual if options.transport == "auto" else [options.transport]
    methods = [Method(way, form, options.tile) for way in transports for form in forms[way]]
    return min(methods, key=Costs(problem, route, machine).fused)


@lru_cache(maxsize=4096)
def estimates(problem: Problem, route: Route, machine: Machine) -> dict[str, float]:
    """For each backend, in the order of preference among equals.

    Only "fused" depends on how a rank accumulates, which is its own affair. So it never loses to
    any but "ring", with which it mixes.
    """
    costs = Costs(problem, route, machine)
    fused = min(costs.fused(method_for(problem, route, machine, Fused())), costs.serial())
    ring = costs.ring()
    return {"fused": fused, "ring": ring, "torch": costs.serial(), "cublasmp": ring + COLLECTIVE}


def bulk_transport(machine: Machine, message_bytes: int) -> str:
    return "kernel" if machine.shares_gpu or message_bytes <= SMALL_MESSAGE else "copies"
