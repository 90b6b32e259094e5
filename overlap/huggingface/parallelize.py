"""Shards a Hugging Face model in place."""

from functools import partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from overlap.dtensor import ColwiseParallel, RowwiseParallel, SharedGather
from overlap.dtensor.styles import distribute
from overlap.huggingface import forwards
from overlap.huggingface.inspection import GATE_UP, HEAD_NORMS, LAYER_NORMS, QKV, check_model
from overlap.nn.ranks import Ranks
from overlap.options import Options, Scaling


def parallelize[Model: nn.Module](
    model: Model,
    mesh: DeviceMesh,
    backend: str | Options = "auto",
    scaling: str | Scaling | None = None,
) -> Model:
    """Gives a Llama, Mistral or Qwen model tensor and sequence parallelism over the 1-D `mesh`.

    Every parameter becomes a DTensor, with the values that the mesh's first rank had. Inputs and
    outputs stay whole, and equal on all ranks. `scaling` applies to the decoder layers.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}: pass the result of init_device_mesh")
    if mesh.ndim != 1:
        raise ValueError(f'mesh has {mesh.ndim} dimensions: pass one of them, such as mesh["tp"]')
    check_model(model, mesh.size())
    sequence, ranks = Shard(forwards.SEQUENCE), Ranks.of(mesh.get_group())
    column = ColwiseParallel(input_layouts=sequence, backend=backend, scaling=scaling)
    row = RowwiseParallel(output_layouts=sequence, backend=backend, scaling=scaling)
    plan = {
        **{f"self_attn.{name}": column for name in QKV},
        **{f"mlp.{name}": column for name in GATE_UP},
        "self_attn.o_proj": row,
        "mlp.down_proj": row,
        "mlp": SharedGather(*GATE_UP),
    }

    base: Any = model.base_model
    norms = [base.norm]
    for layer in base.layers:
        parallelize_module(layer, mesh, plan)
        attention = layer.self_attn
        attention.forward = partial(forwards.attention, attention)
        norms += [getattr(layer, name) for name in LAYER_NORMS]
        norms += [getattr(attention, name) for name in HEAD_NORMS if hasattr(attention, name)]
    for norm in norms:
        distribute(norm, "weight", mesh, Replicate())
        norm.forward = partial(forwards.norm, norm, ranks)
    base.layers[0].register_forward_pre_hook(partial(forwards.split_input, ranks))
    base.register_forward_hook(partial(forwards.gather_outputs, ranks), with_kwargs=True)

    embedding, unsharded = base.embed_tokens, base.embed_tokens.weight
    distribute(embedding, "weight", mesh, Shard(0))
    embedding.forward = partial(forwards.embedding, embedding, ranks)
    for name, head in model.named_children():
        if name == "lm_head":
            head.weight = embedding.weight if head.weight is unsharded else head.weight
            style = ColwiseParallel(output_layouts=Replicate(), backend=backend)
            parallelize_module(head, mesh, style)
        elif isinstance(head, nn.Linear):
            for parameter in ("weight", "bias"):
                distribute(head, parameter, mesh, Replicate())
            head.forward = partial(forwards.replicated_linear, head)  # type: ignore[method-assign]
    return model
