"""Fine-tunes a Hugging Face model with tensor and sequence parallelism.

    torchrun --nproc-per-node 3 examples/finetune.py --save tuned

SmolLM2-135M has 3 key-value heads, so it takes 1 or 3 ranks.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import overlap

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument(
    "--text", type=Path, help="a UTF-8 file; by default Python's language reference"
)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--scaling", choices=("fp8", "mxfp8"))
parser.add_argument("--save", type=Path, help="a folder for the unsharded model")
arguments = parser.parse_args()

device = overlap.init().type
mesh = init_device_mesh(device, (dist.get_world_size(),))

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
text = arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
corpus = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(corpus) < arguments.length:
    parser.error(f"the text has {len(corpus)} tokens, fewer than --length {arguments.length}")
windows = corpus.unfold(0, arguments.length, 1)

model = (
    AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device).train()
)
overlap.parallelize(model, mesh, scaling=arguments.scaling)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)

sampler = torch.Generator().manual_seed(0)  # All ranks must get the same batch.
for step in range(arguments.steps):
    ids = windows[torch.randint(len(windows), (arguments.batch,), generator=sampler)].to(device)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

if arguments.save:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        whole = AutoModelForCausalLM.from_config(model.config)
        whole.load_state_dict(weights)
        whole.generation_config = model.generation_config
        whole.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)
dist.destroy_process_group()
