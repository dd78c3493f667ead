"""An export is the model that was trained, or there is none."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from steadygpt import load
from steadygpt.addons.export import hf_export
from steadygpt.inference.loading import open_model
from steadygpt.model import gpt
from steadygpt.model.probe import forward_of
from tests.support.trained import put_probe


def scale_the_features(monkeypatch):
    stock = gpt.GPT.features
    monkeypatch.setattr(gpt.GPT, "features", lambda *given: 1.002 * stock(*given))


def slow_the_rotation(monkeypatch):
    stock = gpt.rope_frequencies
    monkeypatch.setattr(gpt, "rope_frequencies", lambda shape: stock(shape) / 2)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("edit", [scale_the_features, slow_the_rotation])
def test_a_model_of_an_edited_source_is_refused_in_any_format(project, monkeypatch, edit):
    flags = "--model.architecture=modern", "--trainer.max_steps=8"
    edit(monkeypatch)
    project.fit(*flags).ok()
    project.fit(*flags, "--model.init_from", project.last, "--model.lora_rank=2").ok()
    put_probe(tuned := project.run(1) / "checkpoints/last.ckpt")
    for format, dtype in (("hf", "bf16"), ("gguf", "q8_0"), ("peft", "f16")):
        export = "export", tuned, "--format", format, "--dtype", dtype, "--output=new/out"
        project.steady(*export).refused("cannot be exported", "undo the edit")
        assert not Path("new").exists()
    project.steady("generate", tuned, "--max_new_tokens=2").ok()


@pytest.mark.parametrize("format", ["hf", "gguf"])
@pytest.mark.parametrize("name", ["blocks.0.attention.output.bias", "blocks.1.gain"])
def test_without_a_probe_a_weight_that_the_format_lacks_is_refused(steady, trained, format, name):
    saved = torch.load(trained("llama"), weights_only=True)
    saved["state_dict"][f"network.{name}"], saved["steadygpt"]["probe"] = torch.ones(64), None
    torch.save(saved, "a.ckpt")
    steady("export", "a.ckpt", "--format", format, "--output=out").refused("cannot be exported")


def test_an_imported_models_probe_does_not_follow_an_edit(steady, trained, monkeypatch):
    steady("export", trained("qwen3"), "--format=hf", "--output=out", "--dtype=bf16").ok()
    network = load("out", "cpu").network
    assert open_model("out").probe.accepts(forward_of(network))
    scale_the_features(monkeypatch)
    assert not open_model("out").probe.accepts(forward_of(network))


@pytest.mark.parametrize("format", ["hf", "gguf"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_weight_that_the_type_cannot_hold_is_refused(steady, trained, format):
    saved = torch.load(shutil.copy(trained("llama"), "a.ckpt"), weights_only=True)
    saved["state_dict"]["network.head.weight"][0, 0] = 1e5
    torch.save(saved, "a.ckpt")
    put_probe("a.ckpt")
    export = "export", "a.ckpt", "--format", format, "--output=out"
    steady(*export, "--dtype=f16").refused("f16 cannot", "--dtype bf16")
    assert os.listdir() == ["a.ckpt"]
    steady(*export, "--dtype=bf16").ok()


def test_tensors_that_were_written_wrongly_do_not_take_the_name(steady, trained, monkeypatch):
    def save_wrongly(weights, *more, **options):
        weights["model.norm.weight"] *= 1.05
        save_file(weights, *more, **options)

    checkpoint = trained("llama")
    monkeypatch.setattr(hf_export, "save_file", save_wrongly)
    export = "export", checkpoint, "--format=hf", "--output=out", "--dtype=bf16"
    steady(*export).refused("does not read back", "model.norm.weight", status=1)
    assert not os.listdir()
