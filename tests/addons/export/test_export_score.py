"""An export is scored as it is written, and a type that undoes the tuning is refused."""

import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import pytest
import torch

from steadygpt import load
from steadygpt.addons.export import export_score
from tests.helpers import ROOT, STORY, peer, unavailable
from tests.support.trained import WITH_QWEN2, loss_in_windows, stated_loss
from tests.support.tuning import bases, transformers, tuned, tuning  # noqa: F401

PAIRS = ROOT / "configs/texts/ferry_pairs.jsonl"


def export(steady, model, format, dtype, output="out"):
    return steady("export", model, "--format", format, "--dtype", dtype, "--output", output)


def held_out_tokens(checkpoint):
    """Of a checkpoint of `trained`, which holds out the story's last hundredth."""
    card = torch.load(checkpoint, weights_only=True)["steadygpt"]["data"]
    text = STORY.read_bytes()[-card["parts"]["val"]["bytes"] :].decode()
    return load(checkpoint).tokenizer.encode(text)


def card(folder="out"):
    return Path(folder, "README.md").read_text()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("shape", ["gpt2", "qwen3"])
def test_the_card_has_the_loss_that_transformers_finds(steady, trained, shape, dtype):
    said = export(steady, trained(shape), "hf", dtype).ok().out
    model = peer("transformers").AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    tokens = held_out_tokens(trained(shape))
    expected = loss_in_windows(model, tokens, 48)
    for text in (said, card()):
        assert stated_loss(text, dtype) == pytest.approx(expected, abs=6e-5)
        assert f"all {len(tokens) - 1} scored tokens" in text
        assert ("Its run measured" in text) == (dtype == "f32")


@pytest.mark.slow
@pytest.mark.parametrize("shape", WITH_QWEN2)
def test_a_gguf_file_holds_its_own_score(steady, trained, shape):
    exact = stated_loss(export(steady, trained(shape), "hf", "f32").ok().out, "f32")
    losses = {}
    for dtype in ("f32", "bf16", "q8_0"):
        said = export(steady, trained(shape), "gguf", dtype, f"{dtype}.gguf").ok().out
        description = gguf.GGUFReader(f"{dtype}.gguf").fields["general.description"].contents()
        losses[dtype] = stated_loss(description, dtype)
        assert losses[dtype] == stated_loss(said, dtype)
    assert losses["f32"] == pytest.approx(exact, abs=1e-4)
    assert losses["q8_0"] != losses["f32"]
    assert losses == pytest.approx(dict.fromkeys(losses, exact), abs=0.05)


@contextmanager
def llama_server(file):
    """Yields a client of llama.cpp's server, on loopback."""
    if not shutil.which("llama-server"):
        unavailable("llama.cpp's llama-server is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "-t", "1"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield client
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dtype"), [("gpt2", "f16"), ("modern", "q8_0")])
def test_a_gguf_files_score_is_the_one_that_llama_cpp_finds(project, architecture, dtype):
    sizes = "--model.emb_dim=32", "--data.context_length=128"  # one window holds the 101 tokens
    project.fit(f"--model.architecture={architecture}", *sizes).ok()
    said = export(project.steady, project.run(), "gguf", dtype).ok().out
    tokens = list(project.text.read_bytes()[909:])
    # The probabilities are those before the bias, which only makes it write a whole character.
    options = {"n_predict": 1, "n_probs": 257, "temperature": 0, "logit_bias": [[ord("a"), 1000]]}
    nats = []
    with llama_server("out") as client:
        for end in range(1, len(tokens)):
            reply = client.post("/completion", json=options | {"prompt": tokens[:end]}).json()
            choices = reply["completion_probabilities"][0]["top_logprobs"]
            nats += [-each["logprob"] for each in choices if each["id"] == tokens[end]]
    assert stated_loss(said, dtype) == pytest.approx(sum(nats) / 100, abs=2e-3)


def test_an_f32_export_has_the_runs_own_figures(steady, unbroken):
    said = export(steady, unbroken.run(), "hf", "f32").ok().out
    as_written, of_the_run = re.findall(r"loss .* per byte", said)
    assert as_written == of_the_run


@pytest.mark.slow
def test_a_large_validation_set_is_sampled_and_the_card_says_so(project, monkeypatch):
    project.fit(f"--data.path={STORY}", "--data.val_fraction=0.5", "--trainer.max_steps=4").ok()
    monkeypatch.setattr(export_score, "MOST_TOKENS", 2048)
    export(project.steady, project.run(), "hf", "f32").ok()
    assert re.search(r"on a sample of 2,0\d\d scored tokens", card())
    assert stated_loss(card(), "f32") == pytest.approx(project.record()["best_val_loss"], abs=0.1)


def test_without_its_tokens_it_is_not_scored_until_they_are_put_back(project, monkeypatch):
    project.fit().ok()
    monkeypatch.setenv("STEADYGPT_CACHE", str(project.folder / "another cache"))
    said = export(project.steady, project.run(), "hf", "bf16").ok().out
    for text in (said, card()):
        assert "was not scored" in text
        assert not re.search(r"loss \d|bits per byte", text)
    project.steady(*re.search("export again: steadygpt (.*)", said)[1].split()).ok()
    export(project.steady, project.run(), "hf", "bf16", "again").ok()
    assert stated_loss(card("again"), "bf16") > 0


def test_a_converted_model_is_not_scored(steady, bases):  # noqa: F811
    assert "was not scored" in export(steady, bases["gpt2"], "hf", "bf16").ok().out
    assert "was not scored" in card()


@pytest.mark.slow
def test_adapters_are_scored_as_peft_applies_them(project, bases):  # noqa: F811
    flags = f"--data.path={project.text}", "--data.context_length=16", "--model.lora_rank=4"
    project.fit(*tuning(bases["qwen2"], *flags)).ok()
    export(project.steady, project.run(), "peft", "bf16").ok()
    base = peer("transformers").AutoModelForCausalLM.from_pretrained(bases["qwen2"])
    model = peer("peft").PeftModel.from_pretrained(base, "out")
    size = project.saved()["steadygpt"]["data"]["parts"]["val"]["bytes"]
    tokens = load(project.run()).tokenizer.encode(project.text.read_bytes()[-size:].decode())
    assert stated_loss(card(), "bf16") == pytest.approx(
        loss_in_windows(model, tokens, 16), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hf", "gguf", "peft"])
def test_a_sound_tuning_is_exported_in_a_small_type(steady, tuned, format):  # noqa: F811
    dtype = "q8_0" if format == "gguf" else "bf16"
    said = export(steady, tuned("llama3"), format, dtype).ok().out
    assert "of the tuning" not in said
    assert stated_loss(said, dtype) > 0


@pytest.fixture
def bf16_base(bases):  # noqa: F811
    """As hub models are stored: a change of under half a step of bf16 rounds back to it."""
    shutil.copytree(bases["qwen2"], "base")
    model = peer("transformers").AutoModelForCausalLM.from_pretrained("base")
    model.bfloat16().save_pretrained("base")
    return "base"


SLIGHT_TUNINGS = {
    "pairs": ["--model=steadygpt.PreferenceModule", f"--data.path={PAIRS}", "--model.lora_rank=8"],
    "chats": ["--model.lora_rank=8"],
    "all weights": ["--model.peak_lr=2e-6"],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SLIGHT_TUNINGS)
def test_a_type_that_loses_the_tuning_is_refused(project, bf16_base, monkeypatch, kind):
    slight = "--model.peak_lr=1e-5", "--model.min_lr=1e-6", "--trainer.max_steps=12"
    project.fit(*tuning(bf16_base, *slight, "--data.chats=true", *SLIGHT_TUNINGS[kind])).ok()
    for format in ("hf", "gguf"):
        export(project.steady, project.run(), format, "bf16").refused(
            "of the tuning", "--dtype f32"
        )
        assert not list(Path().glob("out*"))
    export(project.steady, project.run(), "hf", "f32", "exact").ok()
    if kind != "all weights":
        export(project.steady, project.run(), "peft", "bf16", "adapters").ok()
    monkeypatch.setenv("STEADYGPT_CACHE", str(project.folder / "another cache"))
    export(project.steady, project.run(), "hf", "bf16").refused("of the tuning")


@pytest.mark.slow
def test_without_its_base_a_full_fine_tune_says_what_is_not_known(project, bf16_base):
    project.fit(*tuning(bf16_base)).ok()
    assert "of the tuning" not in export(project.steady, project.run(), "hf", "bf16", "a").ok().out
    shutil.rmtree(bf16_base)
    export(project.steady, project.run(), "hf", "bf16").ok()
    assert "how much of the tuning is left is not known" in card()
