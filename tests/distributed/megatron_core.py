"""overlap.megatron against Megatron-Core's own layers, sharded and not."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

import overlap.megatron
from overlap.bench.memory import saved_bytes
from overlap.collective import Collective
from tests.distributed.models import assert_near, tokens


@contextmanager
def _tensor_parallel(me, size):
    if not me.on_gpu:
        overlap.megatron.allow_cpu()
    parallel_state.initialize_model_parallel(size)
    if me.on_gpu:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


def _config(size, **changes):
    settings = {
        "num_layers": 2,
        "hidden_size": 48,
        "num_attention_heads": 6,
        "ffn_hidden_size": 96,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.1,
        "use_cpu_initialization": True,
        "tensor_model_parallel_size": size,
        "sequence_parallel": size > 1,
    }
    return TransformerConfig(**settings | changes)


def _gpt(me, size, convert=overlap.megatron.convert_spec, **changes):
    config = _config(size, **changes)
    spec = convert(get_gpt_decoder_block_spec(config, use_transformer_engine=False))
    torch.manual_seed(0)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = GPTModel(config, spec, 102, 64, parallel_output=False, pg_collection=groups)
    return model.to(me.device)


def _loss(me, model, length):
    ids = tokens(me, length, seed=length)
    positions = torch.arange(length, device=me.device).expand_as(ids)
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=me.device).triu(1)
    logits = model(ids, positions, future)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())


def _own_part(me, parameter, whole):
    if not getattr(parameter, "tensor_model_parallel", False):
        return whole
    dim = parameter.partition_dim
    return torch.cat(
        whole.chunk(me.size * parameter.partition_stride, dim)[me.rank :: me.size], dim
    )


def _unsharded(me, lengths, **changes):
    with _tensor_parallel(me, 1):
        reference = _gpt(me, 1, convert=lambda spec: spec, **changes)
        losses = [_loss(me, reference, length) for length in lengths]
        sum(losses).backward()
    return reference, losses


def a_gpt_matches_the_unsharded_one(me):
    swiglu = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    every_layer = {"recompute_method": "uniform", "recompute_num_layers": 1}
    recompute = {"recompute_granularity": "full", **every_layer} if me.on_gpu else {}
    for changes, backend in zip(({}, swiglu, recompute), me.available()[::-1] * 2, strict=False):
        reference, (expected,) = _unsharded(me, [12], **changes)
        with _tensor_parallel(me, me.size):
            model = _gpt(
                me, me.size, lambda s, b=backend: overlap.megatron.convert_spec(s, b), **changes
            )
            with mock.patch.object(
                Collective, "run", autospec=True, side_effect=Collective.run
            ) as run:
                loss = _loss(me, model, 12)
            assert [call.args[0].named.name for call in run.call_args_list] == [
                getattr(backend, "name", backend)
            ] * 8
            loss.backward()
        assert_near("loss", loss, expected)
        for own, (name, whole) in zip(
            model.parameters(), reference.named_parameters(), strict=True
        ):
            assert torch.equal(own, _own_part(me, own, whole)), name
            if getattr(own, "sequence_parallel", False):
                dist.all_reduce(own.grad)
            assert_near(name, own.grad, _own_part(me, own, whole.grad))


def megatrons_ddp_gets_fused_gradients_without_apex(me):
    reference, _ = _unsharded(me, [12, 21])
    with _tensor_parallel(me, me.size):
        model = _gpt(
            me, me.size, partial(overlap.megatron.convert_spec, gradient_accumulation_fusion=True)
        )
        ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        ddp.zero_grad_buffer()
        for length in (12, 21):
            _loss(me, ddp, length).backward()
        finalize_model_grads([ddp])
    assert model.decoder.layers[0].mlp.linear_fc1.weight.grad_added_to_main_grad
    for own, (name, whole) in zip(model.parameters(), reference.named_parameters(), strict=True):
        assert_near(name, own.main_grad, _own_part(me, own, whole.grad))


def _layers(me, source, skip_bias_add=False, **changes):
    torch.manual_seed(0)
    common = {"config": _config(me.size, **changes), "init_method": torch.nn.init.normal_}
    common |= {"bias": True, "skip_bias_add": skip_bias_add, "tp_comm_buffer_name": "any"}
    column = source.ColumnParallelLinear(48, 24, stride=2, **common)
    row = source.RowParallelLinear(24, 48, input_is_parallel=True, **common)
    for layer in (column, row):
        torch.nn.init.normal_(layer.bias)
    return torch.nn.ModuleList([column, row]).to(me.device)


def _through(me, layers, dtype=torch.float32):
    x = torch.randn(4, 2, 48, generator=torch.Generator().manual_seed(me.rank)).to(me.device, dtype)
    hidden, first_bias = layers[0](x.requires_grad_())
    output, second_bias = layers[1](hidden.tanh())
    output.square().sum().backward()
    return output, first_bias, second_bias, x.grad, [each.grad for each in layers.parameters()]


def layers_return_save_and_checkpoint_what_megatrons_do(me):
    with _tensor_parallel(me, me.size):
        for skip_bias_add in (False, True):
            ours, theirs = (
                _layers(me, s, skip_bias_add) for s in (overlap.megatron, tensor_parallel)
            )
            torch.testing.assert_close(
                _through(me, ours), _through(me, theirs), rtol=1e-4, atol=1e-2
            )
        metadata = {
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)
        }
        for own, stock in zip(ours, theirs, strict=True):
            assert isinstance(own, type(stock))
            assert [vars(p) for p in own.parameters()] == [vars(p) for p in stock.parameters()]
            assert repr(own.sharded_state_dict("x.", (), metadata)) == repr(
                stock.sharded_state_dict("x.", (), metadata)
            )
            own.load_state_dict({"weight": stock.weight, "bias": stock.bias})
        x = torch.ones(4, 2, 48, device=me.device, requires_grad=True)
        saved = [saved_bytes(lambda m=m: m[1](m[0](x)[0]), m.parameters()) for m in (ours, theirs)]
        assert 0 < saved[0] <= saved[1]


def main_grad_follows_megatrons_conventions(me):
    with _tensor_parallel(me, me.size):
        for dtype, total in ((torch.bfloat16, torch.float32), (torch.bfloat16, torch.bfloat16)):
            expected = _through(me, _layers(me, overlap.megatron, params_dtype=dtype), dtype)[-1]
            layers = _layers(
                me, overlap.megatron, params_dtype=dtype, gradient_accumulation_fusion=True
            )
            column, row = (layer.weight for layer in layers)
            column.main_grad = expected[0].to(total, copy=True)
            row.get_main_grad = lambda row=row, total=total: torch.full_like(
                row, torch.nan, dtype=total
            )
            vars(row).update(
                __fsdp_param__=True, grad_added_to_main_grad=False, zero_out_wgrad=True
            )
            _through(me, layers, dtype)
            assert_near("added", column.main_grad, 2 * expected[0], 0.01)
            assert_near("overwritten", row.main_grad, expected[2], 0.01)
            assert column.grad is None
            assert row.grad_added_to_main_grad and not row.grad.any()


def what_is_not_overlapped_is_handed_back_or_refused(me):
    with _tensor_parallel(me, me.size):
        with pytest.warns(UserWarning, match="Megatron's own code.*sequence parallelism is off"):
            ours = _layers(
                me, overlap.megatron, sequence_parallel=False, gradient_accumulation_fusion=True
            )
        assert "handed back" in repr(ours[1])
        theirs = _layers(me, tensor_parallel, sequence_parallel=False)
        torch.testing.assert_close(_through(me, ours), _through(me, theirs))
        ours = _layers(me, overlap.megatron, skip_bias_add=True, gradient_accumulation_fusion=True)
        theirs = _layers(me, tensor_parallel, skip_bias_add=True)
        for layer in (*ours, *theirs):
            layer.sequence_parallel = False  # As Megatron does for some inference.
        with pytest.warns(UserWarning, match="sequence parallelism is off"):
            torch.testing.assert_close(_through(me, ours), _through(me, theirs))
        spec = get_gpt_decoder_block_spec(_config(me.size), use_transformer_engine=False)
        before = repr(spec)
        assert repr(overlap.megatron.convert_spec(spec)) != before == repr(spec)
    with pytest.raises(ValueError, match="get_gpt_layer_local_spec"):
        overlap.megatron.convert_spec(ModuleSpec(torch.nn.Linear))
