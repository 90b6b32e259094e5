"""The examples, briefly, on the CPU."""

import json
import math
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.distributed.ranks import torchrun

pytestmark = pytest.mark.full
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def losses_of(ranks, example, *arguments):
    done = torchrun(ranks, f"examples/{example}.py", *arguments, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout[-5000:]
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", done.stdout)]


def test_finetuning_starts_at_the_models_own_loss_and_saves_a_better_model(tmp_path):
    text = "Each rank multiplies its own shard first, and then each shard as it arrives."
    (tmp_path / "text").write_text(text, "utf-8-sig")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    options = [f"--text={tmp_path / 'text'}", f"--length={ids.shape[1]}", "--batch=2", "--steps=2"]
    losses = losses_of(3, "finetune", *options, f"--save={tmp_path / 'tuned'}")
    before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids, labels=ids).loss.item()
        for name in (MODEL, tmp_path / "tuned")
    )
    assert losses[0] == pytest.approx(before, abs=2e-4)
    assert after < losses[1] < losses[0]


def test_the_megatron_gpt_learns():
    losses = losses_of(2, "megatron_gpt")
    assert losses[0] == pytest.approx(math.log(256), abs=0.2)
    assert sum(losses[-5:]) / 5 < losses[0] - 1


def test_loss_curves_start_together_and_are_plotted(tmp_path):
    curves, plot = tmp_path / "curves.json", tmp_path / "curves.svg"
    losses_of(2, "loss_curves", "--steps=2", f"--json={curves}", f"--plot={plot}")
    stock, *others = json.loads(curves.read_text()).values()
    assert others == [pytest.approx(stock, rel=0.01)] * 5
    assert "overlap MXFP8" in plot.read_text()
