"""overlap.nn against an unsharded model."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import overlap
from overlap.nn import ColumnParallelLinear as Column
from overlap.nn import RowParallelLinear as Row
from tests.distributed.models import (
    NORMS,
    activations,
    assert_near,
    assert_own_gradients,
    blocks,
    with_layers,
)


def _sharded(model, **keywords):
    for block in model:
        with_layers(block, **keywords)
    return model


def _compare(me, model, reference, length, sequence_parallel=True, run=None, tolerance=1e-5):
    x, same_x = (activations(me, length, seed=length).requires_grad_() for _ in range(2))
    if sequence_parallel:
        share = (run or model)(overlap.nn.split_sequence(x, 1))
        output = overlap.nn.gather_sequence(share, 1, length=length)
    else:
        output = (run or model)(x)
    loss, expected = output.square().mean(), reference(same_x).square().mean()
    (loss + expected).backward()
    assert_near("loss", loss, expected, tolerance)
    assert_near("x", x.grad, same_x.grad, tolerance)
    assert_own_gradients(model, reference, me.group, tolerance)


def layers_match_over_accumulated_steps_of_changing_length(me):
    for backend in me.available():
        model, reference = blocks(me)
        _sharded(model, backend=backend)
        for length in (12, 3, 50 * me.size, 13):
            _compare(me, model, reference, length)


def layers_match_without_sequence_parallelism(me):
    for backend in me.available():
        model, reference = blocks(me)
        _compare(
            me, _sharded(model, sequence_parallel=False, backend=backend), reference, 13, False
        )


def compiled_layers_match(me):
    model, reference = blocks(me, count=1)
    compiled = torch.compile(_sharded(model), fullgraph=True, backend="aot_eager")
    for length in (12, 18, 30):
        _compare(me, model, reference, length, run=compiled)


def a_model_built_on_meta_or_copied_still_sums_its_norms(me):
    source, reference = blocks(me)
    model = _sharded(copy.deepcopy(source).to("meta")).to_empty(device=me.device)
    model.load_state_dict(_sharded(source).state_dict())
    overlap.nn.sum_gradients(model[0].get_submodule(NORMS[0]))  # Twice is as once.
    _compare(me, model, reference, 12)
    _compare(me, copy.deepcopy(source), blocks(me)[1], 12)


def a_new_layer_has_the_weights_of_an_unsharded_one(me):
    for kind in (Column, Row):
        torch.manual_seed(1)
        expected = kind.from_linear(nn.Linear(12, 24, device=me.device)).weight
        layer = kind(12, 24, device="meta").to_empty(device=me.device)
        torch.manual_seed(1)
        layer.reset_parameters()
        assert torch.equal(layer.weight, expected)
        assert not layer.bias.any()


def autocast_lowers_the_products_but_not_the_gradients(me):
    for scaling, tolerance in ((None, 0.03), ("fp8", 0.25), ("mxfp8", 0.2)):
        model, reference = blocks(me, count=1)
        _sharded(model, scaling=scaling)
        lowered = torch.autocast(me.device.type, torch.bfloat16)
        assert lowered(model[0].mlp)(activations(me, 4)).dtype == torch.bfloat16
        _compare(me, model, reference, 24, run=lowered(model), tolerance=tolerance)


def a_call_can_replace_the_backend_and_the_scaling(me):
    layer = Column(48, 24, backend="ring", scaling="fp8", device=me.device)
    x, (weight, bias) = activations(me, 4), layer.parameters()
    for chosen in ({}, {"scaling": None}, {"scaling": "mxfp8", "backend": "torch"}):
        keywords = {"backend": "ring", "scaling": "fp8"} | chosen
        with mock.patch("overlap.collective.choose", wraps=overlap.collective.choose) as choose:
            found = layer(x, **chosen)
        assert choose.call_args.args[-1].name == keywords["backend"]
        assert torch.equal(found, overlap.all_gather_gemm(x, weight.t(), bias=bias, **keywords))


def bad_layers_are_refused(me):
    with pytest.raises(ValueError, match="out_features is 7, which 3 ranks cannot share"):
        Column(6, 7)
    with pytest.raises(ValueError, match="in_features is 7"):
        Row(7, 6)
    with pytest.raises(ValueError, match="unknown scaling 'int8'"):
        Row(6, 6, scaling="int8")
    with pytest.raises(TypeError, match="linear is a Embedding"):
        Row.from_linear(nn.Embedding(6, 6))
    with pytest.raises(ValueError, match="length is 99"):
        overlap.nn.gather_sequence(activations(me, 4), 1, length=99)
