import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from steadygpt import UserError, load
from tests.helpers import ROOT, peer, unavailable
from tests.support.run_state import differences
from tests.support.trained import WITH_QWEN2

TEXT = 'The old man counted the steps.\n"Nine," said  Nella\'s dog'


@pytest.fixture(scope="module")
def transformers():
    return peer("transformers")


@pytest.fixture
def exported(steady, trained):
    steady("export", trained("qwen3"), "--format", "hf", "--output", "out").ok()
    return Path("out")


def from_hub(name):
    try:
        return load(name, "cpu")
    except UserError as error:
        if "could not be fetched" not in str(error):
            raise
        unavailable(f"{name} cannot be fetched from the Hugging Face hub")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("tokenizer", ["bytes", "char", "bpe"])
@pytest.mark.parametrize("shape", WITH_QWEN2)
@torch.no_grad()
def test_an_export_is_the_same_model_in_transformers_and_comes_back_the_same(
    steady, trained, transformers, shape, tokenizer, record_property
):
    with torch.enable_grad():
        checkpoint = trained(shape, tokenizer)
    steady("export", checkpoint, "--format", "hf", "--output", "out").ok()
    ours, pipeline = (
        load(checkpoint, "cpu"),
        transformers.pipeline("text-generation", "out", device="cpu"),
    )
    their_tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(info.values())
    text = TEXT + ("" if tokenizer == "char" else " é川 12") + "<|endoftext|>The"
    ids = ours.tokenizer.encode(text)
    assert their_tokenizer(text).input_ids == ids
    assert their_tokenizer.decode(ids) == text
    window = torch.tensor([ids[:48]])
    gap = (theirs(window).logits - ours.network(window)).abs().max().item()
    record_property("largest_gap", gap)
    assert gap < 1e-4
    assert pipeline("The old")[0]["generated_text"].startswith("The old")  # within the context
    written = pipeline("The old", max_new_tokens=20, do_sample=False)[0]["generated_text"]
    assert written.rstrip("\ufffd") == "The old" + ours.generate("The old", 20, temperature=0)

    back = load("out", "cpu")
    weights = back.network.state_dict()
    added = [name for name in weights if name not in ours.network.state_dict()]
    assert all(name.endswith("qkv.bias") and not weights.pop(name).any() for name in added)
    assert_close(weights, ours.network.state_dict(), atol=0, rtol=0)
    assert back.tokenizer.encode(text) == ids


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
@pytest.mark.slow
def test_a_pretrained_model_gives_transformers_logits_and_text(transformers, name, record_property):
    ours = from_hub(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    assert ours.tokenizer.encode(TEXT) == ids[0].tolist()
    gap = (theirs(ids).logits - ours.network(ids)).abs().max().item()
    record_property("largest_gap", gap)
    assert gap < 1e-3
    new = theirs.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.size(1) :]
    assert ours.generate(TEXT, 16, temperature=0) == tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.slow
def test_gpt2_scores_the_verdict_as_transformers_does(verdict):
    score = from_hub("openai-community/gpt2").score(verdict.read_text("utf-8")[18431:])
    assert (round(score.loss, 3), score.tokens) == (3.487, 533)


@pytest.mark.slow
def test_a_sharded_bf16_model_with_padding_fine_tunes_and_resumes_without_its_base(
    project, transformers, exported
):
    config = transformers.AutoConfig.from_pretrained(exported)
    config.vocab_size += 40
    theirs = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    theirs.save_pretrained("base", max_shard_size="100KB")
    shutil.copy(exported / "tokenizer.json", "base")
    ids = torch.arange(20)[None]
    assert_close(load("base", "cpu").network(ids), theirs.float()(ids).logits, atol=2e-3, rtol=0)

    tuning = [
        "--config",
        ROOT / "configs/finetune_gpt2.yaml",
        "--config",
        project.config,
        "--model.init_from",
        "base",
    ]
    project.fit(*tuning).ok()
    project.interrupt(6, *tuning)
    shutil.rmtree("base")
    project.fit(*tuning, "--auto_resume").ok()
    assert differences(project.run(0), project.run(1)) == []
    assert load(project.run()).context_length == 48
    project.steady("export", project.run(), "--format", "hf", "--output", "tuned").ok()
    assert (
        len(json.loads(Path("tuned/generation_config.json").read_text())["suppress_tokens"]) == 40
    )


def test_pickled_or_cut_weights_are_refused(steady, exported):
    weights = exported / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    steady("generate", exported).refused("damaged")
    weights.rename(exported / "pytorch_model.bin")
    steady("generate", exported).refused("Pickled weights")


def test_the_card_has_the_recipe_the_data_and_the_loss_and_no_local_folder(steady, unbroken):
    steady("export", unbroken.run(), "--format", "hf", "--output", "out").ok()
    card = Path("out/README.md").read_text()
    for expected in (
        f"loss {unbroken.record()['best_val_loss']:.4f}",
        "peak_lr: 0.02",
        "909 tokens",
    ):
        assert expected in card
    assert str(unbroken.folder) not in card
