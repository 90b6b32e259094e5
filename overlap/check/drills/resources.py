"""The workspace: its size, its lack, and its end."""

import gc
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import torch
import torch.distributed as dist

import overlap
from overlap.check.drills.catalogue import drill
from overlap.check.stage import LINKED, Stage, expect, raises
from overlap.comm.link import SLOT_ALIGNMENT
from overlap.comm.team import Team, team_of

CYCLES = 50
LARGE = (256, 16, 8192)  # 4 MB from each rank.


@drill("ring")
def workspace_is_proportional(stage: Stage) -> None:
    largest = 0
    for rows in (8, 100, 20, 110, 700, 1):
        stage.check("ag", (rows, 16, 64))
        largest = max(largest, stage.size * rows * 64 * 2)
        held = stage.link.held_bytes
        most = 1.5 * largest + stage.size * SLOT_ALIGNMENT
        expect(largest <= held <= most, f"{held} bytes are held for a call of {largest}")


@drill(*LINKED, "cublasmp", own_group=True)
def out_of_memory(stage: Stage) -> None:
    """On one rank. All must raise, and lose nothing."""
    stage.check("ag")
    large = stage.trial("ag", LARGE)
    if stage.on_gpu:
        full = mock.patch("torch.cuda.mem_get_info", return_value=(0, 0))
    else:
        full = mock.patch("psutil.virtual_memory", return_value=SimpleNamespace(available=0))
    if stage.is_odd:
        full.start()
    try:
        with raises(overlap.WorkspaceError, f"rank {stage.odd_rank} failed in .* out of memory"):
            large.caller(stage.backend)()
    finally:
        full.stop()
    stage.check("ag")
    large.verify(stage.finish(large.caller(stage.backend)), "")


@drill("ring")
def more_than_the_machine_has(stage: Stage) -> None:
    stage.check("ag")
    with raises(overlap.WorkspaceError, "out of memory"):
        stage.link.reserve(2**44)
    stage.check("ag")


@drill(*LINKED)
def steady_calls_wait_for_nothing(stage: Stage) -> None:
    """Neither for the store nor for the GPU, though each call checks that the ranks agree."""
    overlap.reserve(
        100 * stage.size, 64, group=stage.group, backend=stage.backend, device=stage.device
    )
    trials = [stage.trial(op, (rows, 64, 64)) for op in ("ag", "rs", "ar") for rows in (9, 100)]
    waited = RuntimeError("a steady call waited on the host")
    with (
        mock.patch.object(Team, "exchange", side_effect=waited),
        mock.patch("torch.cuda.synchronize", side_effect=waited),
    ):
        results = [trial.caller(stage.backend)() for trial in trials]
    for trial, result in zip(trials, results, strict=True):
        trial.verify(result, "")


@drill("ring")
def closing_frees_everything(stage: Stage) -> None:
    def held() -> tuple[int, int, int, int]:
        stage.barrier()
        process, used = psutil.Process(), -torch.cuda.mem_get_info()[0] if stage.on_gpu else 0
        mapped = Path("/proc/self/maps").read_text().count("memfd:overlap")
        stage.barrier()
        return mapped, process.num_fds(), process.num_threads(), used

    call = stage.trial("ag", LARGE).caller(stage.backend)

    def cycle() -> None:
        call()
        overlap.close(stage.group)

    cycle()
    gc.collect()
    before = held()
    for _ in range(CYCLES):
        cycle()
    *counts, used = (late - early for late, early in zip(held(), before, strict=True))
    expect(max(counts) <= 0, f"mappings, descriptors and threads grew by {counts}")
    # Others may be using the GPU. A leak would be 4 MB or more for each rank and cycle.
    expect(used < CYCLES * 2**21, f"the GPU has {used} bytes less free")


@drill("ring", "cublasmp")
def group_is_destroyed_and_made_again(stage: Stage) -> None:
    """Without `close`, and by one rank long before the others: nothing in that is collective."""
    for _ in range(2):
        again = Stage(stage.world, stage.new_group())
        again.check("ag", LARGE, stage.backend)
        made = [weakref.ref(each) for each in team_of(again.group).resources]
        for turn in (True, False):
            if stage.is_odd == turn:
                dist.destroy_process_group(again.group)
                del again
                expect(not any(each() for each in made), "the workspace outlives its group")
            stage.barrier()
