"""FSDP2 across pairs of ranks, and tensor parallelism within each pair."""

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import overlap
from tests.distributed.models import (
    activations,
    assert_near,
    assert_own_gradients,
    assert_same_gradients,
    blocks,
    language_model,
    mesh_of,
    tokens,
    with_layers,
)


def _sharded(model, mesh, scaling=None, **settings):
    overlap.parallelize(model, mesh["tp"], "ring", scaling)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"], **settings)
    return model


def _step(me, mesh, model, reference, seed, tolerance=1e-5):
    batches = [tokens(me, 11 + seed, seed=10 * seed + replica) for replica in range(2)]
    own = mesh["dp"].get_local_rank()
    loss = model(batches[own], labels=batches[own]).loss
    expected = [reference(ids, labels=ids).loss for ids in batches]
    (loss + sum(expected) / 2).backward()
    assert_near("loss", loss, expected[own], tolerance)


def _setting(me, **changes):
    model, reference = language_model(me, vocab_size=104, intermediate_size=64, **changes)
    return mesh_of(me, 2, 2, names=("dp", "tp")), model, reference


def training_with_accumulation_matches(me):
    mesh, model, reference = _setting(me, tie_word_embeddings=True)
    _sharded(model, mesh).gradient_checkpointing_enable({"use_reentrant": False})
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for step in range(2):
        for last in (False, True):
            model.set_requires_gradient_sync(last)
            _step(me, mesh, model, reference, 2 * step + last)
        assert_same_gradients(model, reference)
        assert_near(
            "norm", *(torch.nn.utils.clip_grad_norm_(m.parameters(), 1) for m in (model, reference))
        )
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def plain_layers_and_their_norms_match(me):
    mesh, (model, reference) = mesh_of(me, 2, 2, names=("dp", "tp")), blocks(me)
    group, own = mesh["tp"].get_group(), mesh["dp"].get_local_rank()
    for block in model:
        fully_shard(with_layers(block, group=group), mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    batches = [activations(me, 12, seed) for seed in range(2)]
    share = model(overlap.nn.split_sequence(batches[own], 1, group))
    overlap.nn.gather_sequence(share, 1, group).square().mean().backward()
    reference(torch.cat(batches)).square().mean().backward()
    assert_own_gradients(model, reference, group)


def mixed_precision_and_mxfp8_stay_close(me):
    mesh, model, reference = _setting(me)
    _sharded(model, mesh, "mxfp8", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    _step(me, mesh, model, reference, 0, tolerance=0.01)
    assert_same_gradients(model, reference, tolerance=0.25)


def a_model_built_on_meta_loads_and_gives_back_a_full_checkpoint(me):
    mesh, model, reference = _setting(me)
    buffers = dict(model.model.rotary_emb.named_buffers())
    _sharded(model.to("meta"), mesh).to_empty(device=me.device)
    model.model.rotary_emb._buffers.update(buffers)
    full = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, dict(reference.state_dict()), options=full)
    _step(me, mesh, model, reference, 0)
    assert_same_gradients(model, reference)
    saved = get_model_state_dict(model, options=full)
    torch.testing.assert_close(saved, dict(reference.state_dict()), rtol=0, atol=0)
