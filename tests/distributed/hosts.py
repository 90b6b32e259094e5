"""Scenarios for four ranks, of which 0 and 1 are on one host and 2 and 3 on another."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import overlap
from overlap.backends import on_torch
from overlap.backends.cublasmp import backend as cublasmp
from overlap.check.stage import OPERATIONS, Stage

# Each moves 8 MB or more.
LARGE = {"ag": (1024, 16, 2048), "rs": (1024, 2048, 16), "ar": (2048, 2048, 16)}


def _without_cublasmp():
    return mock.patch.object(cublasmp, "cublasmp_refusal", return_value="it is missing")


def ring_and_fused_refuse_with_the_reason(me):
    for backend in ("ring", "fused")[: 1 + me.on_gpu]:
        with pytest.raises(overlap.UnsupportedError, match=r"share one host.* on host0, host1"):
            me.check("ag", backend=backend)


def auto_takes_torch_where_cublasmp_cannot_overlap(me):
    """These hosts are linked by sockets."""
    for lacking in (True, False):
        overlap.close()
        with _without_cublasmp() if lacking and me.rank == 3 else nullcontext():
            reason = "it is missing" if lacking else "no symmetric memory"
            for operation in OPERATIONS:
                explained = me.trial(operation).explain("auto")
                assert explained.backend == "torch"
                assert (reason if me.on_gpu else "CUDA") in explained.passed_over["cublasmp"]
                me.check(operation, LARGE[operation], "auto")


def _order_of_steps(me, operation, backend, group=None):
    """A letter for each start of a transfer, GEMM and wait."""
    steps = mock.Mock()
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.multiple(
            on_torch,
            **{
                name: mock.Mock(wraps=getattr(on_torch, name))
                for name in ("all_gather_into", "reduce_scatter_into", "_multiply", "_wait")
            },
        ),
    ):
        steps.attach_mock(all_reduce, "T")
        for name in ("all_gather_into", "reduce_scatter_into"):
            steps.attach_mock(getattr(on_torch, name), "T")
        steps.attach_mock(on_torch._multiply, "G")
        steps.attach_mock(on_torch._wait, "W")
        me.check(operation, LARGE[operation], backend, group)
    calls = steps.mock_calls
    assert len({call.kwargs["async_op"] for call in calls if call[0] == "T"}) == 1
    return "".join(
        call[0].lower() if call.kwargs.get("async_op") is False else call[0] for call in calls
    )


def torch_pipelines_across_hosts_and_only_there(me):
    pipelined = {"ag": "TTTT" + "WG" * 4, "rs": "GT" * 4 + "W", "ar": "GT" * 4 + "W"}
    serial = {"ag": "tWG", "rs": "GtW", "ar": "GtW"}
    within_host, _ = dist.new_subgroups(2)
    for operation in OPERATIONS:
        assert _order_of_steps(me, operation, "torch") == pipelined[operation]
        assert _order_of_steps(me, operation, overlap.Torch(chunks=1)) == serial[operation]
        assert _order_of_steps(me, operation, "torch", within_host) == serial[operation]


def tensor_parallelism_within_each_host_takes_the_fast_path(me):
    mesh = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    own = Stage(me.world, mesh.get_group("tensor"))
    assert own.trial("ag").explain("auto").backend == ("fused" if me.on_gpu else "ring")
    torch.manual_seed(0)
    whole, x = torch.nn.Linear(32, 64, device=me.device), torch.randn(4, 8, 32, device=me.device)
    layer = overlap.nn.ColumnParallelLinear.from_linear(whole, group=own.group)
    layer(x[me.rank]).square().sum().backward()
    dist.all_reduce(layer.weight.grad, group=mesh.get_group("data"))
    whole(x).square().sum().backward()
    expected = whole.weight.grad.chunk(2)[me.rank % 2]
    torch.testing.assert_close(layer.weight.grad, expected, rtol=1e-4, atol=1e-4)
    overlap.close(own.group)
