"""Exports of the models that run as transformers' own."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from steadygpt import load
from tests.support.families import TINY, tiny_model

Auto = transformers.AutoModelForCausalLM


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
