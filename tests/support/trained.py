import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from steadygpt import GPT
from steadygpt.model.probe import Probe, forward_of
from steadygpt.runs.checkpoint import read_checkpoint
from tests.helpers import SHAPES, STORY, Project

WITH_QWEN2 = SHAPES | {"qwen2": {"architecture": "modern", "qkv_bias": True, "n_kv_heads": 1}}


def put_probe(path):
    """Of the checkpoint's weights as they are now, under the source as it is now."""
    saved = torch.load(path, weights_only=True)
    checkpoint = read_checkpoint(Path(path))
    shape = checkpoint.architecture
    network = GPT.from_weights(shape, checkpoint.weights)
    probe = Probe.take(forward_of(network), shape.vocab_size, shape.context_length)
    saved["steadygpt"]["probe"] = asdict(probe)
    del checkpoint  # which has the file mapped
    torch.save(saved, path)


def stated_loss(text, dtype):
    """The export's own loss, from its card or from what the command has printed."""
    return float(re.search(rf"As written, in {dtype}: loss ([\d.]+),", text)[1])


@torch.no_grad()
def loss_in_windows(model, tokens, length):
    """The loss of a model of transformers on consecutive windows, in a plain loop."""
    nats = 0.0
    for start in range(0, len(tokens) - 1, length):
        window = torch.tensor(tokens[start : start + length + 1])
        logits = model(window[None, :-1]).logits[0].float()
        nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return nats / (len(tokens) - 1)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, steady, session_cache):
    """A checkpoint of the given shape and tokenizer, with weights large enough to show a mix-up."""
    made = {}

    def make(shape, tokenizer="bpe"):
        if (shape, tokenizer) not in made:
            project = Project(tmp_path_factory.mktemp("trained"), steady)
            settings = WITH_QWEN2[shape] | {
                "n_layers": 2,
                "n_heads": 4,
                "emb_dim": 64,
                "norm_eps": 1e-3,
            }
            settings |= {"rope_theta": 500.0} if "architecture" in settings else {}
            settings |= {"head_dim": 32} if shape == "qwen3" else {}
            data = f"--data.path {STORY} --data.tokenizer {tokenizer} --data.context_length 48"
            model = [f"--model.{key}={value}" for key, value in settings.items()]
            project.fit(
                *model, *data.split(), "--trainer.max_steps=4", "--data.val_fraction=0.01"
            ).ok()
            saved, generator = project.saved(), torch.Generator().manual_seed(0)
            for weight in saved["state_dict"].values():
                weight += 0.2 * torch.randn(weight.shape, generator=generator)
            torch.save(saved, project.last)
            put_probe(project.last)
            made[shape, tokenizer] = project.last
        return made[shape, tokenizer]

    return make
