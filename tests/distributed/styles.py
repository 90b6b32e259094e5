"""overlap.dtensor against an unsharded model and against torch's own styles."""

import copy
import itertools
import shutil
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as stock
from torch.utils.checkpoint import checkpoint

import overlap
from overlap.collective import Collective
from tests.distributed import models
from tests.distributed.models import (
    activations,
    assert_near,
    assert_same_gradients,
    blocks,
    mesh_of,
)


def _sharded(model, mesh, styles=overlap.dtensor, shared=True, **keywords):
    plan = {
        **{n: styles.ColwiseParallel(input_layouts=Shard(1), **keywords) for n in models.COLUMNS},
        **{
            name: styles.RowwiseParallel(
                output_layouts=Shard(1), use_local_output=False, **keywords
            )
            for name in models.ROWS
        },
        **{name: stock.SequenceParallel() for name in models.NORMS},
    }
    if shared:
        plan["attention"] = overlap.dtensor.SharedGather("q", "k", "v")
        plan["mlp"] = overlap.dtensor.SharedGather("gate", "up")
    for block in model:
        stock.parallelize_module(block, mesh, plan)
    return model


def _compare(me, mesh, model, reference, length, run=None):
    x = activations(me, length, seed=length).requires_grad_()
    share = distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_()
    loss = (run or model)(share).full_tensor().square().mean()
    expected = reference(x).square().mean()
    (loss + expected).backward()
    assert_near("loss", loss, expected)
    assert_near("x", share.grad, x.grad)
    assert_same_gradients(model, reference)


def styles_match_with_uneven_tokens_and_features(me):
    mesh = mesh_of(me)
    for backend, shared in itertools.product(me.available(), (True, False)):
        model, reference = blocks(me, inner=67)
        _sharded(model, mesh, shared=shared, backend=backend)
        for length in (12, 13):
            _compare(me, mesh, model, reference, length)


def compiled_and_checkpointed_styles_match(me):
    mesh, (model, reference) = mesh_of(me), blocks(me, count=1)
    _sharded(model, mesh)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(x):
        return checkpoint(model, x, use_reentrant=False)

    _compare(me, mesh, model, reference, 12, run=compiled)


def every_layout_gives_what_torchs_style_gives(me):
    mesh, x = mesh_of(me), torch.randn(6, 9, 12, generator=torch.Generator().manual_seed(0))
    layouts = [Replicate(), Shard(0), Shard(1), Shard(-1)]
    cases = itertools.product(
        ("ColwiseParallel", "RowwiseParallel"), layouts, [*layouts, Partial()], (True, False)
    )
    for name, given, wanted, plain in cases:
        if wanted.is_partial() and (plain or name == "ColwiseParallel"):
            continue
        results = []
        for styles in (overlap.dtensor, stock):
            torch.manual_seed(0)
            style = getattr(styles, name)(
                input_layouts=given, output_layouts=wanted, use_local_output=plain
            )
            layer = stock.parallelize_module(nn.Linear(12, 18, device=me.device), mesh, style)
            share = distribute_tensor(x, mesh, [given])
            share = (share.to_local() if plain else share).detach().requires_grad_()
            output = layer(share)
            assert isinstance(output, DTensor) != plain
            models.whole(output).square().sum().backward()
            tensors = (output, share.grad, layer.weight.grad, layer.bias.grad)
            results.append([models.whole(each) for each in tensors])
        for found, expected in zip(*results, strict=True):
            assert_near(f"{name} {given} {wanted} {plain}", found, expected)


def torchs_styles_can_come_before_and_after(me):
    """They hand on tensors whose collective is still in flight."""
    mesh, (model, reference) = mesh_of(me), blocks(me, count=1)
    first, second = copy.deepcopy(model[0].mlp), model[0].mlp
    for mlp, styles in ((first, stock), (second, overlap.dtensor)):
        plan = {name: styles.ColwiseParallel(input_layouts=Shard(1)) for name in ("gate", "up")}
        stock.parallelize_module(
            mlp, mesh, plan | {"down": styles.RowwiseParallel(output_layouts=Shard(1))}
        )
    x, mlp = activations(me, 12).requires_grad_(), reference[0].mlp
    output = overlap.nn.gather_sequence(first(second(first(overlap.nn.split_sequence(x, 1)))), 1)
    found, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (output, mlp(mlp(mlp(x)))))
    assert_near("x", found, expected)


def a_block_gathers_once_unless_a_layer_has_hooks(me):
    mesh, (model, _) = mesh_of(me), blocks(me, count=1)
    attention, seen = _sharded(model, mesh)[0].attention, []

    def collectives():
        with mock.patch.object(Collective, "run", autospec=True, side_effect=Collective.run) as run:
            attention(activations(me, 4))
        return run.call_count

    assert collectives() == 2
    attention.k.register_forward_hook(lambda _, __, output: seen.append(output.shape))
    assert (collectives(), seen) == (4, [(2, 12, 16)])


def checkpoints_pass_between_both_styles_and_an_unsharded_model(me):
    mesh, (model, reference) = mesh_of(me), blocks(me, inner=67)
    chain = [_sharded(model, mesh)]
    for make in (
        lambda m: _sharded(m, mesh, stock, False),
        lambda m: _sharded(m, mesh),
        lambda m: m,
    ):
        chain.append(make(blocks(me, inner=67)[0].to("meta")).to_empty(device=me.device))
    ours, theirs = ({n: p.placements for n, p in each.named_parameters()} for each in chain[:2])
    assert ours == theirs
    for source, target in itertools.pairwise(chain):
        folder = me.world.gather(tempfile.mkdtemp() if me.rank == 0 else None)[0]
        dcp.save(source.state_dict(), checkpoint_id=folder)
        dcp.load(target.state_dict(), checkpoint_id=folder)
        me.world.barrier()
        if me.rank == 0:
            shutil.rmtree(folder)
    torch.testing.assert_close(chain[-1].state_dict(), reference.state_dict(), rtol=0, atol=0)
    _compare(me, mesh, chain[2], reference, 12)


def what_a_style_would_get_wrong_is_refused(me):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    mesh, (model, _) = mesh_of(me), blocks(me, count=1)
    with pytest.raises(TypeError, match="would lose what this Doubled adds"):
        stock.parallelize_module(Doubled(6, 6), mesh, overlap.dtensor.ColwiseParallel())
    mlp = _sharded(model, mesh)[0].mlp
    with pytest.raises(TypeError, match=r"a is a DTensor: .*to_local"):
        overlap.gemm(mlp.up.weight, mlp.down.weight)
    with mock.patch.object(models.Mlp, "forward", lambda self, x: self.up(x * 2)):  # noqa: SIM117
        with pytest.raises(ValueError, match=r"up shares a gather .* given something else"):
            mlp(activations(me, 4))
    mlp.up = nn.Sequential(mlp.up)
    with pytest.raises(TypeError, match=r"Mlp\.up is a Sequential"):
        mlp(activations(me, 4))
