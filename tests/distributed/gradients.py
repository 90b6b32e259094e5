"""What autograd does around the products. `overlap check` judges the gradients' values."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import overlap
from overlap import all_gather_gemm as ag
from overlap import gemm_reduce_scatter as rs
from overlap.backends.ring import RingBackend
from overlap.bench.memory import saved_bytes
from overlap.matmul import local
from overlap.ops import replicated_gemm
from overlap.workers import captured
from tests.replays import without_replays


def _leaves(me, rows=40, seed=0):
    generator = torch.Generator().manual_seed(seed * 100 + me.rank)
    shapes = [(rows, 32), (64, 32), (32, 64)]
    return [torch.randn(s, generator=generator).to(me.device).requires_grad_() for s in shapes]


def _mlp(x, up, down, **keywords):
    return rs(ag(x, up.t(), **keywords).tanh(), down.t(), **keywords)


def _step(function, leaves):
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output.square().sum(), leaves)


def _assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _ring_calls():
    return mock.patch.object(RingBackend, "_run", autospec=True, side_effect=RingBackend._run)


def only_the_input_shard_is_saved(me):
    x, up, _ = _leaves(me)
    for scaling in (None, "fp8", "mxfp8"):
        saved = saved_bytes(partial(ag, x, up.t(), scaling=scaling), [up])
        assert saved == x.nbytes
    frozen = up.detach()
    assert saved_bytes(lambda: ag(x, frozen.t()), [frozen]) == x.element_size()


@without_replays()
def frozen_operands_cost_no_gemm_and_no_transfer(me):
    x, up, _ = _leaves(me)

    def work(a, b):
        output = ag(a, b.t(), backend="ring")
        with (
            _ring_calls() as calls,
            mock.patch.object(local, "multiply", wraps=local.multiply) as gemm,
        ):
            output.sum().backward()
        return calls.call_count, gemm.call_count

    assert work(x, up) == (2, 2)
    assert work(x.detach(), up) == (1, 1)
    assert work(x, up.detach()) == (1, 0)  # Its GEMM is the ring's chunks.


@without_replays()
def each_backward_gemm_runs_while_its_transfer_is_under_way(me):
    """Rank 0 holds each GEMM until rank 1 has what it sent, which a serial schedule never would."""
    x, up, _ = _leaves(me)
    ag(x, up.t(), backend="ring").sum().backward()
    arrived, original = [], RingBackend._run_beside

    def watched(backend, task, *rest):
        if me.rank == 0:
            return original(
                backend, lambda: (me.world.barrier(), arrived.append(True), task()), *rest
            )
        original(backend, task, *rest)
        overlap.synchronize()
        me.world.barrier()
        return arrived.append(True)

    with mock.patch.object(RingBackend, "_run_beside", watched):
        ag(x, up.t(), backend="ring").sum().backward()
    assert len(arrived) == 2


@without_replays()
def an_error_in_a_backward_gemm_reaches_every_rank(me):
    x, up, _ = _leaves(me)
    output = ag(x, up.t(), backend="ring")
    failing = mock.patch.object(local, "multiply", side_effect=MemoryError)
    if me.rank == 0:
        with failing, pytest.raises(MemoryError):
            output.sum().backward()
    else:
        with pytest.raises(overlap.PeerError, match=r"rank 0 raised .* of a backward pass"):
            output.sum().backward()
            overlap.synchronize()


@without_replays()
def recomputation_gives_identical_gradients_and_overlaps(me):
    for scaling in (None, "fp8", "mxfp8"):
        mlp = partial(_mlp, backend="ring", scaling=scaling)
        for step in range(3):
            expected = _step(mlp, _leaves(me, 24 + 8 * step, step))[1:]
            for reentrant in (True, False):
                leaves = _leaves(me, 24 + 8 * step, step)
                with _ring_calls() as forward:
                    output = checkpoint(mlp, *leaves, use_reentrant=reentrant)
                with _ring_calls() as backward:
                    output.square().sum().backward()
                _assert_identical([each.grad for each in leaves], expected)
                assert backward.call_count >= forward.call_count + 3


@without_replays()
def selective_checkpointing_can_keep_a_product(me):
    mlp = partial(_mlp, backend="ring")
    expected, counts = _step(mlp, _leaves(me)), []
    for kept in ([], [torch.ops.overlap.gemm_reduce_scatter.default]):

        def policy(_, operator, *args, kept=kept, **kwargs):
            return (
                CheckpointPolicy.MUST_SAVE
                if operator in kept
                else CheckpointPolicy.PREFER_RECOMPUTE
            )

        contexts = partial(create_selective_checkpoint_contexts, policy)
        selective = partial(checkpoint, mlp, use_reentrant=False, context_fn=contexts)
        with _ring_calls() as calls:
            _assert_identical(_step(selective, _leaves(me)), expected)
        counts.append(calls.call_count)
    assert counts == [7, 6]


def results_can_be_changed_in_place(me):
    def in_place(x, up, down):
        return rs(ag(x.view(2, -1, 32), up.t(), dim=1).relu_(), down.t(), dim=1).mul_(2)

    def copying(x, up, down):
        return rs(ag(x.view(2, -1, 32), up.t(), dim=1).relu(), down.t(), dim=1) * 2

    _assert_identical(_step(in_place, _leaves(me)), _step(copying, _leaves(me)))


def a_result_that_only_some_ranks_use_still_counts(me):
    x, up, down = _leaves(me)
    first, second = ag(x, [up.t(), down], backend="ring")
    found = torch.autograd.grad(first.sum() + second.sum() if me.rank else first.sum(), x)
    first, second = ag(x, [up.t(), down], backend="ring")
    _assert_identical(found, torch.autograd.grad(first.sum() + second.sum() * bool(me.rank), x))


def _every_function(x, up, down, **keywords):
    (first, second), gathered = ag(
        x, [up.t(), down], bias=[up[:, 0], None], return_gathered=True, **keywords
    )
    gathered = gathered if isinstance(gathered, torch.Tensor) else gathered.dequantize()
    summed = overlap.gemm_all_reduce((first * second).tanh(), down.t(), **keywords) + gathered
    mixed = overlap.gemm(summed, overlap.quantize(up, "mxfp8", dim=(-1, -2)).t(), first, 0.5, 2.0)
    again = replicated_gemm(summed, up.t(), **keywords)
    return rs((mixed + again).tanh(), down.t(), bias=down[:, 0] * 0, **keywords)


@pytest.mark.full
def compiled_calls_equal_eager_ones(me):
    choices = [("torch", None), (overlap.Ring(1), overlap.FP8(fast_accum=True)), ("auto", "mxfp8")]
    for backend, scaling in choices:
        eager = partial(_every_function, backend=backend, scaling=scaling, group=me.group)
        compiled = torch.compile(eager, fullgraph=True, dynamic=True, backend="aot_eager")
        for rows in (40, 7, 96):
            with torch._dynamo.config.patch(error_on_recompile=rows != 40):
                found = _step(compiled, _leaves(me, rows))
            torch.testing.assert_close(found, _step(eager, _leaves(me, rows)), rtol=1e-5, atol=1e-2)


@pytest.mark.gpu
def a_captured_training_step_replays_on_new_data(me):
    for backend in me.available():
        for scaling in (None, "fp8", "mxfp8"):
            mlp, leaves = partial(_mlp, backend=backend, scaling=scaling), _leaves(me, 128)
            _step(mlp, leaves)
            graph, found = captured(partial(_step, mlp, leaves))
            for seed in range(1, 4):
                fresh = _leaves(me, 128, seed)
                with torch.no_grad():
                    torch._foreach_copy_(leaves, fresh)
                graph.replay()
                torch.testing.assert_close(found, _step(mlp, fresh))
