"""Exports of the models that run as transformers' own."""

import json
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from torch.testing import assert_close

import steadygpt
from steadygpt import GPTModule, load
from tests.helpers import best_checkpoint, peer
from tests.support.families import TINY, VOCABULARY, tiny_model
from tests.support.trained import loss_in_windows, stated_loss
from tests.support.tuning import tuning

Auto = transformers.AutoModelForCausalLM

SHORT = "--trainer.max_steps=4", "--trainer.val_check_interval=4", "--model.warmup=1"


def tuned_on_text(project, family, *more):
    tiny_model(family, Path("base"))
    said = project.fit("--model.init_from=base", "--model.dropout=0", *SHORT, *more).ok().out
    assert "\nExport " in said
    return project.run()


def tune_on_chats(project, family, spare_rows):
    """With LoRA. The chats bring two tokens, for which the base has so many rows to spare."""
    tiny_model(
        family, Path("base"), **{"vocab_size": VOCABULARY + spare_rows} if spare_rows else {}
    )
    tokenizer = Tokenizer.from_file("base/tokenizer.json")
    filling = VOCABULARY - tokenizer.get_vocab_size()
    tokenizer.add_tokens([f"<unused{number}>" for number in range(filling)])
    tokenizer.save("base/tokenizer.json")
    project.fit(*tuning("base", "--data.context_length=128", "--model.lora_rank=2", *SHORT)).ok()


def adapted_as_the_card_says(folder):
    usage = re.search(r"^    from peft.*?\n\n#", Path(folder, "README.md").read_text(), re.S | re.M)
    peer("peft")
    names = {}
    exec(textwrap.dedent(usage[0][:-1]), names)
    assert names["tokenizer"].chat_template  # which the base lacks
    stated = json.loads(Path(folder, "generation_config.json").read_text())
    assert names["model"].generation_config.eos_token_id == stated["eos_token_id"]
    return names["model"].eval()


@pytest.mark.slow
@pytest.mark.needs_addon("lora", "chat")
@pytest.mark.parametrize("family", TINY)
def test_the_export_and_the_adapter_give_the_trained_logits(project, family, record_property):
    tune_on_chats(project, family, spare_rows=2 if family == "phi" else 0)
    for format in ("hf", "peft"):
        project.steady("export", project.run(), "--format", format, "--output", format).ok()

    trained = GPTModule.load_from_checkpoint(best_checkpoint(project.run()), map_location="cpu")
    last_id = load(project.run(), "cpu").tokenizer.vocab_size - 1
    ids = torch.tensor([[last_id, *range(30), last_id - 1, *range(300, 320)]])
    expected = trained.eval()(ids)
    with steadygpt.adapters_off(trained.network):
        assert (trained(ids) - expected).abs().max() > 0.01
    for name, model in [
        ("hf", Auto.from_pretrained("hf")),
        ("peft", adapted_as_the_card_says("peft")),
    ]:
        gap = (model(input_ids=ids).logits - expected).abs().max().item()
        record_property(f"largest_gap_{name}", gap)
        assert gap < 1e-4, name


@pytest.mark.slow
@pytest.mark.needs_addon("lora", "chat")
def test_an_adapter_is_refused_where_new_tokens_have_a_bias(project):
    tune_on_chats(project, "phi", spare_rows=0)
    project.steady("export", project.run(), "--format=peft", "--output=a").refused("--format hf")
    project.steady("export", project.run(), "--format=hf", "--output=a").ok()


@pytest.mark.slow
@pytest.mark.needs_addon("lora")
def test_an_adapter_needs_its_bases_config_as_it_was(project):
    run = tuned_on_text(project, "mistral", "--model.lora_rank=2")
    config = Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 4}))
    project.steady("export", run, "--format=peft", "--output=out").refused("has changed")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", ["gemma2", "mixtral", "gemma3_vision"])
def test_it_is_scored_as_written_and_refused_if_that_loses_the_tuning(project, family):
    run = tuned_on_text(project, family)
    said = project.steady("export", run, "--format=hf", "--output=out", "--dtype=bf16").ok().out
    assert "were not at hand" not in said
    assert {weight.dtype for weight in Auto.from_pretrained("out").parameters()} == {torch.bfloat16}
    size = project.saved()["steadygpt"]["data"]["parts"]["val"]["bytes"]
    tokens = load(run, "cpu").tokenizer.encode(project.text.read_bytes()[-size:].decode())
    loss = loss_in_windows(Auto.from_pretrained("out", dtype=torch.float32), tokens, 16)
    assert stated_loss(said, "bf16") == pytest.approx(loss, abs=1e-4)
    for file in Path("out").iterdir():
        assert str(Path.cwd()).encode() not in file.read_bytes(), file
        assert file.stat().st_mode == Path("out/README.md").stat().st_mode

    if family == "mixtral":  # whose base is in bf16, to which slight changes are rounded back
        project.fit(
            "--model.init_from=base", *SHORT, "--model.peak_lr=1e-6", "--model.min_lr=0"
        ).ok()
        export = "export", project.run(1), "--format=hf", "--output=slight", "--dtype=bf16"
        project.steady(*export).refused("of the tuning would be left")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", TINY)
@torch.no_grad()
def test_a_converted_model_keeps_its_logits_and_its_ids(steady, family):
    tiny_model(family, Path("base"))
    assert "AutoTokenizer" not in steady("export", "base", "--format=hf", "--output=out").ok().out
    exported, faults = Auto.from_pretrained("out", output_loading_info=True)
    assert not any(faults.values())
    ids = torch.arange(40)[None]
    base = Auto.from_pretrained("base", dtype=torch.float32)
    assert_close(exported(ids).logits, base(ids).logits, atol=0, rtol=0)
    write = transformers.pipeline("text-generation", "out", device="cpu")
    written = write("The old", max_new_tokens=8, do_sample=False)[0]["generated_text"]
    ours = load("base", "cpu").generate("The old", 8, temperature=0)
    assert written.rstrip("\ufffd") == "The old" + ours.rstrip("\ufffd")


def test_for_gguf_the_commands_of_the_converter_are_printed(steady):
    tiny_model("mistral", Path("base"))
    result = steady("export", "base", "--format=gguf", "--output=my model.gguf", "--dtype=q8_0")
    result.refused("converter")
    export, convert = map(shlex.split, re.findall("^  (.*)", result.err, re.M))
    steady(*export[1:]).ok()
    assert convert[1].endswith("convert_hf_to_gguf.py")
    assert Path(convert[2], "config.json").exists()
    assert convert[3:] == ["--outfile", "my model.gguf", "--outtype", "q8_0"]


def test_it_says_where_transformers_would_read_other_ids(steady, bases):
    """A Qwen2 with a sliding window is not our GPT, and gets Qwen's way of splitting text."""
    folder = Path(shutil.copytree(bases["qwen2"], "base"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"use_sliding_window": True, "sliding_window": 8}
    config["layer_types"] = ["sliding_attention", "full_attention"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "AutoTokenizer" not in steady("export", "base", "--format=hf", "--output=a").ok().out
    shutil.copy(bases["gpt2"] / "tokenizer.json", folder)
    said = steady("export", "base", "--format=hf", "--output=b").ok().out
    assert "PreTrainedTokenizerFast" in said
    text = "Cafe\u0301  12345"
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("b")
    assert theirs.encode(text) == load("base", "cpu").tokenizer.encode(text)
