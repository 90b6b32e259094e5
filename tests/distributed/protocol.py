"""Scenarios for groups and their workspace. `overlap check -k fault-` has most of this kind."""

from datetime import timedelta
from unittest import mock

import pytest
import torch

import overlap
from overlap import hardware
from overlap.check.stage import LINKED
from overlap.comm import memory, topology
from overlap.comm.team import team_of


def a_bad_argument_signals_no_peer(me):
    me.check("rs")
    if me.rank == 0:
        a, b = torch.ones(7, 4, device=me.device), torch.ones(4, 4, device=me.device)
        with pytest.raises(ValueError, match=r"7 rows .* 3 ranks .* pad them to 9"):
            overlap.gemm_reduce_scatter(a, b, backend="ring")
    me.check("rs")


def failing_to_grow_raises_everywhere_and_loses_nothing(me):
    me.check("ag")
    failing = mock.Mock(side_effect=OSError("no memory"))
    patches = (
        mock.patch("os.posix_fallocate", failing),
        mock.patch.object(memory, "_SymmetricMemory", mock.Mock(empty_strided_p2p=failing)),
    )
    if me.rank == 2:
        patches[me.on_gpu].start()
    with pytest.raises(overlap.WorkspaceError, match=r"rank 2 failed in allocating .* no memory"):
        me.check("ag", (512, 16, 32))
    mock.patch.stopall()
    me.check("ag")
    me.check("ag", (512, 16, 32))


def auto_explains_itself(me):
    a = torch.zeros(6, 8, device=me.device)
    explained = overlap.explain(overlap.gemm_reduce_scatter, a, a.t())
    has_fused = len(me.available(LINKED)) > 1
    assert explained.backend == ("fused" if has_fused else "torch" if me.on_gpu else "ring")
    assert explained.transport == ("kernel" if has_fused else None)
    assert {explained.backend, *explained.passed_over} == {"fused", "ring", "cublasmp", "torch"}


def a_rank_outside_the_group_is_refused(me):
    pair = me.new_group([0, 2])
    if me.rank == 1:
        with pytest.raises(ValueError, match="not in the group"):
            overlap.synchronize(pair)


def closing_on_one_rank_alone_does_no_lasting_harm(me):
    for _ in range(me.rank):
        overlap.close()
    me.check("ag")


def the_error_gives_the_timeout_of_the_rank_that_waited(me):
    me.check("ag")
    me.settle()
    overlap.configure(timeout=0.3 if me.rank == 0 else 20)
    if me.rank != 2:
        with pytest.raises(overlap.PeerError, match=r"rank 0 waited more than 0\.3 s .* rank 2"):
            me.check("rs", (4, 16, 32))
    me.barrier()


def a_choice_rests_on_what_all_ranks_hardware_can_do(me):
    older = hardware.gpu((9, 0), (12, 8))
    with mock.patch.object(topology, "hardware_of", lambda _: older if me.rank else hardware.CPU):
        found = topology.common_hardware(topology.places(team_of(None), me.device))
    assert found == older._replace(casts_fp8=False)


def on_gloo_an_absent_rank_is_torchs_own_error(me):
    group = torch.distributed.new_group(timeout=timedelta(seconds=2), backend="gloo")
    me.barrier()
    if me.rank != 2:
        with pytest.raises(RuntimeError, match=r"Timed out|closed") as raised:
            overlap.gemm_all_reduce(*torch.ones(2, 4, 4), group=group, backend="torch")
        assert not isinstance(raised.value, overlap.OverlapError)
    me.barrier()
