"""overlap.parallelize against the unsharded Hugging Face models."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import overlap
from overlap.collective import Collective
from tests.distributed.models import (
    activations,
    assert_near,
    assert_same_gradients,
    language_model,
    mesh_of,
    tokens,
    train_on_tokens,
)


def _pair(me, *args, backend="auto", **changes):
    model, reference = language_model(me, *args, **changes)
    return overlap.parallelize(model, mesh_of(me), backend), reference


def every_family_matches_over_accumulated_steps_of_any_length(me):
    variants = [
        ("Llama", {"attention_bias": True, "mlp_bias": True}),
        ("Llama", {"tie_word_embeddings": True, "attn_implementation": "eager"}),
        ("Mistral", {"sliding_window": 5}),
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen3", {}),
    ]
    for (family, changes), backend in zip(variants, me.available() * 3, strict=False):
        model, reference = _pair(me, family, backend=backend, **changes)
        for length in (12, 2, 13, 41):
            train_on_tokens(model, reference, tokens(me, length, seed=length))


def a_layer_makes_two_gathers_and_two_scatters(me):
    model, _ = _pair(me)
    with mock.patch.object(Collective, "run", autospec=True, side_effect=Collective.run) as run:
        model(tokens(me, 12))
    problems = [call.args[0].problem for call in run.call_args_list]
    layer = [("ALL_GATHER", 3), ("REDUCE_SCATTER", 1), ("ALL_GATHER", 2), ("REDUCE_SCATTER", 1)]
    assert [(each.operation.name, len(each.widths)) for each in problems] == 2 * layer


def clipping_and_stock_optimisers_keep_tied_weights_tied(me):
    for settings in ({"foreach": True}, {"foreach": False}, {"fused": True}):
        model, reference = _pair(me, tie_word_embeddings=True)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        optimisers = [
            torch.optim.AdamW(m.parameters(), eps=1e-4, **settings) for m in (model, reference)
        ]
        for step in range(3):
            train_on_tokens(model, reference, tokens(me, 11, seed=step))
            norms = [
                nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (model, reference)
            ]
            assert_near("the norm", *norms)
            assert norms[1] > 0.5
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
        for found, (name, expected) in zip(
            model.parameters(), reference.named_parameters(), strict=True
        ):
            assert_near(name, found, expected)


def both_kinds_of_checkpointing_match(me):
    for reentrant in (True, False):
        model, reference = _pair(me)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        train_on_tokens(model, reference, tokens(me, 13))


@pytest.mark.full
def a_compiled_model_matches(me):
    model, reference = _pair(me, num_hidden_layers=1)
    model.model.layers[0].compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (12, 13, 20):
        train_on_tokens(model, reference, tokens(me, length))


@pytest.mark.full
def inductor_compiles_the_whole_model(me):
    model, reference = _pair(me, "Qwen3", num_hidden_layers=1)
    model.compile(fullgraph=True)
    train_on_tokens(model, reference, tokens(me, 13))


def frozen_parameters_stay_frozen(me):
    model, reference = language_model(me)
    for each in (model, reference):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(
                any(part in name for part in ("v_proj", "1.mlp.down", "0.post"))
            )
    train_on_tokens(overlap.parallelize(model, mesh_of(me)), reference, tokens(me, 13))


def masks_embeddings_and_hidden_states_are_whole(me):
    model, reference = _pair(me, "Llama", "Model")
    mask = torch.ones(2, 13, dtype=torch.long, device=me.device)
    mask[0, 9:] = 0
    results = []
    for each in (model, reference):
        x = activations(me, 13).requires_grad_()
        output = each(inputs_embeds=x, attention_mask=mask, output_hidden_states=True)
        sum(state.square().mean() for state in output.hidden_states).backward()
        as_tuple = each(inputs_embeds=x, return_dict=False)
        results.append([output.last_hidden_state, *output.hidden_states, x.grad, as_tuple[0]])
    for index, pair in enumerate(zip(*results, strict=True)):
        assert_near(index, *pair)
    assert_same_gradients(model, reference)


def a_classifier_matches(me):
    model, reference = _pair(me, "Llama", "ForSequenceClassification")
    labels = torch.tensor([0, 1], device=me.device)
    losses = [each(tokens(me, 13), labels=labels).loss for each in (model, reference)]
    sum(losses).backward()
    assert_near("loss", *losses)
    assert_same_gradients(model, reference)


def generation_and_a_copy_match(me):
    model, reference = _pair(me, use_cache=True)
    settings = {"max_new_tokens": 6, "do_sample": False, "inputs": tokens(me, 7)[:1]}
    duplicate = copy.deepcopy(model)
    nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
    assert torch.equal(duplicate.generate(**settings), reference.generate(**settings))


def unknown_models_are_refused_unchanged(me):
    def refused(model, error, message, **keywords):
        before = [(type(m), set(vars(m)), *map(id, m.parameters())) for m in model.modules()]
        with pytest.raises(error, match=message):
            overlap.parallelize(model, mesh_of(me), **keywords)
        assert before == [
            (type(m), set(vars(m)), *map(id, m.parameters())) for m in model.modules()
        ]

    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=8))
    refused(gpt2, TypeError, "GPT2Model: .* Llama, Mistral, Qwen2, Qwen3")
    model, _ = language_model(me, num_key_value_heads=4)
    refused(model, ValueError, "num_key_value_heads is 4, which 3 ranks .* a mesh of 1, 2, 4")
    model, other = language_model(me)
    refused(model, ValueError, "unknown backend 'nccl'", backend="nccl")
    attention = model.model.layers[1].self_attn
    attention.v_proj = nn.Sequential(attention.v_proj)
    refused(model, TypeError, r"model\.layers\.1\.self_attn\.v_proj is a .*Sequential")
    other.model.layers[1].mlp.adapter = nn.Linear(2, 2)
    refused(other, TypeError, r"layers\.1\.mlp\.adapter")
    refused(_pair(me)[0], ValueError, "already sharded")
