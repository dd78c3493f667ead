"""Llama 3 and Qwen2 in and out, and what a model expects around its text."""

import io
import json
import shutil
import sys
from itertools import islice
from pathlib import Path

import gguf
import pytest
import torch
from torch.testing import assert_close

from steadygpt import TextDataModule, load
from steadygpt.inference.generation import continue_tokens
from tests.addons.export.test_llama_cpp import PROMPT, greedy, llama
from tests.helpers import ROOT, STORY, unavailable
from tests.support.llama_server import answers_of
from tests.support.tuning import FAMILIES, TALK, tuning

IDS = torch.arange(3, 250)[None]


def read(*parts):
    return json.loads(Path(*parts).read_text())


@pytest.mark.parametrize("family", ["llama3", "qwen2"])
@torch.no_grad()
def test_it_goes_in_and_out_as_the_same_model(steady, bases, transformers, family):
    open_theirs = transformers.AutoModelForCausalLM.from_pretrained
    expected = open_theirs(bases[family])(IDS).logits
    assert_close(load(bases[family], "cpu").network(IDS), expected, atol=1e-4, rtol=0)
    steady("export", bases[family], "--format=hf", "--output=out").ok()
    assert_close(open_theirs("out")(IDS).logits, expected, atol=0, rtol=0)
    assert read("out/config.json")["model_type"] == FAMILIES[family]["config"][0]
    steady("export", bases[family], "--format=hf", "--output=half", "--dtype=bf16").ok()
    assert_close(open_theirs("half").state_dict(), open_theirs("out").bfloat16().state_dict())


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", ["llama3", "qwen2"])
def test_llama_cpp_reads_and_writes_the_same(steady, bases, family, story):
    model, text = load(bases[family], "cpu"), story[:300] + " It's 1234567 é川."
    steady("export", bases[family], "--format=gguf", "--output=a.gguf").ok()
    Path("a.txt").write_text(text, "utf-8")
    ids = json.loads(llama("llama-tokenize", "-m", "a.gguf", "-f", "a.txt", "--ids"))
    assert ids == [0] * (family == "llama3") + model.tokenizer.encode(text)
    ours = model.generate(PROMPT, 30, temperature=0)
    assert len(ours) > 20 and ours in greedy("a.gguf", 30)
    steady("export", bases[family], "--format=gguf", "--output=b.gguf", "--dtype=bf16").ok()
    assert "BF16" in {tensor.tensor_type.name for tensor in gguf.GGUFReader("b.gguf").tensors}
    assert PROMPT in greedy("b.gguf", 2)


def test_tokens_template_and_settings_pass_through_two_tunings(project, bases, transformers):
    plain = "--data.path", STORY, "--trainer.max_steps=2"
    project.fit(*tuning(bases["llama3"], *plain)).ok()
    project.fit(*tuning(project.run(), *plain)).ok()
    project.steady("export", project.run(1), "--format=hf", "--output=out").ok()
    before, after = map(transformers.AutoTokenizer.from_pretrained, (bases["llama3"], "out"))
    assert after("The").input_ids == before("The").input_ids
    assert after.apply_chat_template(TALK) == before.apply_chat_template(TALK)
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()
    written = read("out/generation_config.json")
    assert sorted(written.pop("eos_token_id")) == [1, 2]
    assert (written["bos_token_id"], written["top_p"], written["do_sample"]) == (0, 0.9, True)
    assert {*load(project.run(1)).tokenizer.conventions.end_tokens} == {1, 2}


def test_the_opening_token_begins_every_window_and_document(bases):
    base = load(bases["llama3"], "cpu")
    Path("a.txt").write_text(STORY.read_text()[:3000].replace("\n\n", "<|endoftext|>"))
    data = TextDataModule("a.txt", tokenizer=str(bases["llama3"]), context_length=16)
    data.text.inherit(base.tokenizer.conventions)
    for inputs, targets in (*islice(data.train_dataloader(), 3), *data.val_dataloader()):
        assert (inputs[:, 0] == 0).all()
        assert (targets[(inputs == 1) & (targets >= 0)] == 0).all()


@torch.no_grad()
def test_the_opening_token_stays_in_a_long_prompt_and_in_each_scored_window(bases, story):
    model, seen = load(bases["llama3"], "cpu"), []
    model.context_length = 16
    model.network.token_embedding.register_forward_pre_hook(lambda _, x: seen.extend(x[0].tolist()))
    model.generate(story[:500], 20, temperature=0)
    assert len(windows := [row for row in seen if row[1:]]) > 2 and {w[0] for w in windows} == {0}
    seen.clear()
    ids = model.tokenizer.encode(story[:500])
    score = model.score(story[:500])
    assert {row[0] for row in seen} == {0} and score.tokens == len(ids)
    runs = [torch.tensor([0, *ids[at : at + 16]]) for at in range(0, len(ids), 16)]
    nats = sum(float(model.network.loss(run[None, :-1], run[None, 1:])) for run in runs)
    assert score.loss == pytest.approx(nats / len(ids))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("family", "dropout"), [("gpt2", 0.1), ("llama3", 0)])
def test_fine_tuning_takes_the_bases_own_dropout(steady, bases, family, dropout):
    flags = ["--config", ROOT / "configs/finetune_gpt2.yaml", "--trainer.max_steps=1"]
    flags += ["--model.init_from", bases[family], "--sample.max_new_tokens=0"]
    steady("fit", *flags).ok()
    assert load("lightning_logs/version_0").network.shape.dropout == dropout
    assert ("trained with none" in steady("fit", *flags, "--model.dropout=0.2").err) == (
        not dropout
    )


def test_a_sharded_model_in_the_hubs_cache_opens_offline(bases, transformers, monkeypatch):
    from huggingface_hub import constants

    repository, commit = Path("hub/models--some--model").absolute(), "0" * 40
    shutil.copytree(bases["qwen2"], files := repository / "snapshots" / commit)
    (files / "model.safetensors").unlink()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(bases["qwen2"])
    theirs.save_pretrained(files, max_shard_size="100KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load("some/model").chat("a", 5, seed=0) == load(bases["qwen2"]).chat("a", 5, seed=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_chat_transformers_and_llama_server_give_one_answer(steady, tuned, transformers, family):
    if not shutil.which("llama-server"):
        unavailable("llama.cpp's llama-server is not on the PATH")
    ask = "--system", TALK[0]["content"], "--prompt", TALK[3]["content"], "--max_new_tokens=8"
    ours = steady("chat", tuned(family), *ask, "--temperature=0").ok().out
    for format in ("hf", "gguf"):
        steady("export", tuned(family), "--format", format, "--output", format).ok()
    messages, write = [TALK[0], TALK[3]], transformers.pipeline("text-generation", "hf")
    theirs = write(messages, max_new_tokens=8, do_sample=False)[0]["generated_text"][-1]["content"]
    assert ours.strip() and ours.strip() == theirs.strip()
    assert ours.strip() == answers_of("gguf", [messages], 8)[0].strip()


def test_chat_keeps_its_history_until_the_context_is_full(steady, tuned, monkeypatch):
    prompts, run = [], tuned("gpt2")
    tokenizer = load(run).tokenizer

    def watching(network, prompt, *arguments, **options):
        prompts.append(tokenizer.decode(prompt))
        return continue_tokens(network, prompt, *arguments, **options)

    monkeypatch.setattr("steadygpt.inference.language_model.continue_tokens", watching)
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"Step {n}?\n\n" for n in range(24))))
    result = steady("chat", run, "--system=Be brief.", "--max_new_tokens=4", "--temperature=0").ok()
    assert len(prompts) == 24 and prompts[1].startswith(prompts[0] + result.out.split("\n")[0])
    assert "Step 0" not in prompts[-1] and "Step 22" in prompts[-1] and "is full" in result.err
    assert prompts[-1].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user")
