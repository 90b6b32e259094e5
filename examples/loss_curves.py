"""Trains a small Llama from scratch with torch's own styles and with overlap, and compares them.

    torchrun --nproc-per-node 2 examples/loss_curves.py --plot curves.svg

The text is Python's language reference, as bytes. Run-to-run noise is what separates runs of
torch's styles whose initial weights differ by about one rounding to BF16.
"""

import argparse
import itertools
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import overlap

BATCH, LENGTH, WARM_UP, SMOOTHING = 8, 128, 30, 20
STOCK = ("DTensor", "DTensor, nudged", "DTensor, nudged again")
SCALINGS = {"overlap BF16": None, "overlap FP8": "fp8", "overlap MXFP8": "mxfp8"}


def build(run: str, mesh: DeviceMesh) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=8, **sizes))
    if run in STOCK[1:]:
        torch.manual_seed(STOCK.index(run))
        for parameter in model.parameters():
            parameter.data *= 1 + 2**-9 * torch.randn_like(parameter)
    model.to(mesh.device_type)
    if run in SCALINGS:
        return overlap.parallelize(model, mesh, scaling=SCALINGS[run])
    plan = {
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
    }
    return parallelize_module(model, mesh, plan)


def train(run: str, mesh: DeviceMesh, steps: int) -> torch.Tensor:
    model, losses = build(run, mesh), []
    windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH, 1)
    # torch's plan mixes plain and DTensor parameters, which foreach refuses.
    optimiser = torch.optim.AdamW(model.parameters(), 5e-4, (0.9, 0.95), foreach=run in SCALINGS)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1 / WARM_UP, total_iters=WARM_UP)
    sampler = torch.Generator().manual_seed(0)
    for _ in range(steps):
        ids = windows[torch.randint(len(windows), (BATCH,), generator=sampler)].to(mesh.device_type)
        with torch.autocast(mesh.device_type, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def compare(curves: dict[str, torch.Tensor]) -> None:
    def distance(one: str, other: str) -> float:
        return float((curves[one] - curves[other]).square().mean().sqrt())

    noise = max(distance(*pair) for pair in itertools.combinations(STOCK, 2))
    print(f"Run-to-run noise: {noise:.4f} RMS")
    for run, curve in curves.items():
        end, reference = (each[-SMOOTHING:].mean() for each in (curve, curves[STOCK[0]]))
        print(
            f"{run}: ends at {end:.4f} ({end / reference - 1:+.2%}), "
            f"{distance(run, STOCK[0]):.4f} RMS from {STOCK[0]}"
        )


def plot(curves: dict[str, torch.Tensor], title: str, path: Path) -> None:
    from matplotlib import pyplot

    figure, (losses, gaps) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for run, curve in curves.items():
        style = {"color": "grey", "linewidth": 0.8} if run in STOCK else {"linewidth": 1.1}
        losses.plot(curve, label=None if run in STOCK[1:] else run, **style)
        gaps.plot(100 * (curve / curves[STOCK[0]] - 1), **style)
    losses.set(xlabel="step", ylabel="loss")
    losses.legend()
    gaps.set(xlabel="step", ylabel="% above DTensor")
    figure.suptitle(title)
    figure.savefig(path)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--plot", type=Path, help="needs the plot extra")
parser.add_argument("--json", type=Path)
arguments = parser.parse_args()

device = overlap.init().type
mesh = init_device_mesh(device, (dist.get_world_size(),))
curves = {run: train(run, mesh, arguments.steps) for run in (*STOCK, *SCALINGS)}
if dist.get_rank() == 0:
    compare(curves)
    if arguments.json:
        arguments.json.write_text(json.dumps({run: c.tolist() for run, c in curves.items()}))
    if arguments.plot:
        rig = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
        plot(curves, f"{mesh.size()} ranks on {rig}", arguments.plot)
dist.destroy_process_group()
