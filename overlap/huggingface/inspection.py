"""Makes sure that a model is one whose every forward we know, before anything is changed."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
LAYER_NORMS, HEAD_NORMS = ("input_layernorm", "post_attention_layernorm"), ("q_norm", "k_norm")
_HEADS = ("lm_head", "score", "qa_outputs")


def _expected_classes(model: Any, kind: str) -> Mapping[str, str]:
    """By each module's path."""
    source = f"transformers.models.{kind}.modeling_{kind}.{FAMILIES[kind]}"
    linear, norm = "torch.nn.modules.linear.Linear", f"{source}RMSNorm"
    of_layer = {
        "": f"{source}DecoderLayer",
        ".self_attn": f"{source}Attention",
        ".mlp": f"{source}MLP",
        **{f".self_attn.{name}": linear for name in (*QKV, "o_proj")},
        **{f".self_attn.{name}": norm for name in HEAD_NORMS},
        **{f".mlp.{name}": linear for name in (*GATE_UP, "down_proj")},
        **{f".{name}": norm for name in LAYER_NORMS},
    }
    base = next(name for name, module in model.named_modules() if module is model.base_model)
    inside = {"embed_tokens": "torch.nn.modules.sparse.Embedding", "norm": norm}
    for index in range(len(getattr(model.base_model, "layers", ()))):
        inside |= {f"layers.{index}{path}": name for path, name in of_layer.items()}
    prefixed = {f"{base}.{path}".lstrip("."): name for path, name in inside.items()}
    return {base: f"{source}Model", **prefixed, **dict.fromkeys(_HEADS, linear)}


def check_model(model: Any, size: int) -> None:
    config: Any = getattr(model, "config", None)
    kind = getattr(config, "model_type", None)
    if not isinstance(model, nn.Module) or kind not in FAMILIES:
        raise TypeError(
            f"model is a {type(model).__name__}: parallelize takes the Hugging Face families "
            f"{', '.join(FAMILIES.values())}. For others, write a plan with overlap.dtensor"
        )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("the model is already sharded: call parallelize once, and before FSDP")
    expected = _expected_classes(model, kind)
    for path, module in model.named_modules():
        found = f"{type(module).__module__}.{type(module).__name__}"
        own = list(module.parameters(recurse=False))
        if path in expected:
            known = found == expected[path] and "forward" not in vars(module)
            known &= all(name in ("weight", "bias") for name in module._parameters)
        else:
            known = not own
        if not known:
            raise TypeError(
                f"{path or 'the model'} is a {found} that parallelize does not know, or whose "
                "forward or parameters were changed. Adapters, quantised layers and device_map "
                "are not supported"
            )
    for name in ("num_attention_heads", "num_key_value_heads"):
        if (count := getattr(config, name)) % size:
            heads = config.num_key_value_heads
            fitting = ", ".join(str(each) for each in range(1, heads + 1) if heads % each == 0)
            raise ValueError(
                f"{name} is {count}, which {size} ranks cannot share equally: "
                f"use a mesh of {fitting}"
            )
