"""Trains a small Megatron-Core GPT on overlapped layers, with neither apex nor Transformer Engine.

torchrun --nproc-per-node 2 examples/megatron_gpt.py
"""

from pydoc_data.topics import topics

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

import overlap

STEPS, BATCH, LENGTH = 20, 4, 64

device = overlap.init().type
if device == "cpu":
    overlap.megatron.allow_cpu()
parallel_state.initialize_model_parallel(dist.get_world_size())
torch.manual_seed(0)
if device == "cuda":
    tensor_parallel.model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=2,
    hidden_size=128,
    num_attention_heads=8,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    tensor_model_parallel_size=dist.get_world_size(),
    sequence_parallel=True,
    use_cpu_initialization=True,
)
spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
spec = overlap.megatron.convert_spec(spec, gradient_accumulation_fusion=True)
groups = ProcessGroupCollection.use_mpu_process_groups()
gpt = GPTModel(config, spec, vocab_size=256, max_sequence_length=LENGTH, pg_collection=groups)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt.to(device))
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)

windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH + 1, 1)
positions = torch.arange(LENGTH, device=device).expand(BATCH, -1)
future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
for step in range(STEPS):
    text = windows[torch.randint(len(windows), (BATCH,))].to(device)
    model.zero_grad_buffer()
    loss = model(text[:, :-1], positions, future, labels=text[:, 1:]).mean()
    loss.backward()
    finalize_model_grads([model])  # Sums the gradients of norms and row biases.
    for parameter in model.parameters():
        parameter.grad = parameter.main_grad
    optimiser.step()
    optimiser.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
dist.destroy_process_group()
