"""Small unsharded models, and the comparison of a sharded one with them."""

import copy

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn import functional

import overlap

WIDTH, HEAD = 48, 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.k = nn.Linear(WIDTH, WIDTH, bias=False)  # Softmax would cancel its gradient.

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o(heads.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, inner), nn.Linear(WIDTH, inner)
        self.down = nn.Linear(inner, WIDTH)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.second_norm, self.mlp = nn.LayerNorm(WIDTH), Mlp(inner)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


COLUMNS = ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up")
ROWS = ("attention.o", "mlp.down")
NORMS = ("first_norm", "second_norm")


def blocks(me, inner=96, count=3):
    """The same on every rank, and a copy."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(inner) for _ in range(count))).to(me.device)
    return model, copy.deepcopy(model)


def with_layers(block, sequence_parallel=True, group=None, **keywords):
    keywords |= {"sequence_parallel": sequence_parallel, "sequence_dim": 1, "group": group}
    for name in (*COLUMNS, *ROWS):
        kind = overlap.nn.ColumnParallelLinear if name in COLUMNS else overlap.nn.RowParallelLinear
        block.set_submodule(name, kind.from_linear(block.get_submodule(name), **keywords))
    return overlap.nn.sum_gradients(block, group) if sequence_parallel else block


def activations(me, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, length, WIDTH, generator=generator).to(me.device)


def language_model(me, family="Llama", head="ForCausalLM", **changes):
    """Its vocabulary and MLP do not divide among 2, 3 or 4 ranks."""
    settings = {
        "vocab_size": 101,
        "hidden_size": WIDTH,
        "intermediate_size": 67,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 6,
        "head_dim": HEAD,
        "pad_token_id": 40,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.1,
        "use_cache": False,
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**settings | changes)
    model = getattr(transformers, family + head)(config).to(me.device)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Ones and zeros would hide mistakes.
                parameter.add_(torch.randn_like(parameter) / 10)
    return model, copy.deepcopy(model)


def tokens(me, length, seed=0):
    ids = torch.randint(101, (2, length), generator=torch.Generator().manual_seed(seed))
    ids[1, length // 2] = 40
    return ids.to(me.device)


def mesh_of(me, *shape, names=None):
    return init_device_mesh(me.device.type, shape or (me.size,), mesh_dim_names=names)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_near(name, found, expected, tolerance=1e-5):
    found, expected = whole(found).detach().double(), expected.detach().double()
    assert found.shape == expected.shape, f"{name}: {found.shape}, not {expected.shape}"
    error = (found - expected).norm() / expected.norm()
    assert error <= tolerance, f"{name}: relative error {error:.2g}"


def assert_same_gradients(model, reference, tolerance=1e-5):
    pairs = zip(model.parameters(), reference.named_parameters(), strict=True)
    for parameter, (name, expected) in pairs:
        if expected.grad is None:
            assert parameter.grad is None, name
        else:
            assert_near(name, parameter.grad, expected.grad, tolerance)


def assert_own_gradients(model, reference, group, tolerance=1e-5):
    """For parameters that hold this rank's part without saying so."""
    for (name, own), full in zip(model.named_parameters(), reference.parameters(), strict=True):
        split = [dim for dim in range(own.dim()) if own.shape[dim] != full.shape[dim]]
        part = full.grad.chunk(group.size(), *split)[group.rank()] if split else full.grad
        assert_near(name, own.grad, part, tolerance)


def train_on_tokens(model, reference, ids, tolerance=1e-5):
    """One forward and backward pass of two language models, which must agree."""
    found, expected = (each(input_ids=ids, labels=ids) for each in (model, reference))
    assert_near("logits", found.logits, expected.logits, tolerance)
    assert_near("loss", found.loss, expected.loss, tolerance)
    found.loss.backward()
    expected.loss.backward()
    assert_same_gradients(model, reference, tolerance)
