"""All the files and keys of a model count, as they do in transformers."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers
from torch.testing import assert_close

from steadygpt import UserError, load
from steadygpt.addons.chat.chat_template import render
from steadygpt.inference.loading import open_model
from steadygpt.model.probe import forward_of
from tests.helpers import STORY, tokenizer_named
from tests.support.tuning import FAMILIES, SCALING, TALK

TEXT = "The old<|im_end|> man <tool>went<|im_start|>down  <s>the</s> steps é川"
OWN = {
    str(index): {"content": token, "special": True}
    for index, token in enumerate(FAMILIES["qwen2"]["special"])
}
TOOL = {"content": "<tool>", "lstrip": True, "normalized": False, "special": False}


def change(file, **keys):
    """A key that is given as ... is taken out."""
    path = Path("model", file)
    content = (json.loads(path.read_text()) if path.exists() else {}) | keys
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def assert_reads_alike(transformers):
    ours, theirs = (
        load("model", "cpu").tokenizer,
        transformers.AutoTokenizer.from_pretrained("model"),
    )
    ids = theirs(TEXT, add_special_tokens=False).input_ids
    assert ours.encode(TEXT) == tokenizer_named("model").encode(TEXT) == ids
    assert ours.decode(ids) == theirs.decode(ids)
    assert ours.conventions.end_tokens[0] == theirs.eos_token_id
    if theirs.chat_template:
        assert render(ours, TALK, False) == theirs.apply_chat_template(TALK, tokenize=False)


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": {"eos_token": ...},
            "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}},
        },
        {"special_tokens_map.json": {"eos_token": "<|im_end|>"}},
        {
            "tokenizer_config.json": {"added_tokens_decoder": OWN | {"400": TOOL}},
            "special_tokens_map.json": {"eos_token": "<|im_end|>"},  # which is then not read
        },
        {"added_tokens.json": {"</s>": 401, "<tool>": 400}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<tool>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"tool_token": "<tool>"}}},
        {"tokenizer_config.json": {"pad_token": "he", "tool_token": "<tool>"}},
        {"tokenizer_config.json": {"chat_template": "the other one"}},
        {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}},
    ],
)
def test_the_files_beside_the_tokenizer_count(steady, bases, transformers, files):
    shutil.copytree(bases["qwen2"], "model")
    for name, keys in files.items():
        change(name, **keys)
    assert_reads_alike(transformers)
    steady("export", "model", "--format=hf", "--output=out").ok()
    before, after = map(transformers.AutoTokenizer.from_pretrained, ("model", "out"))
    assert (after(TEXT), after.eos_token) == (before(TEXT), before.eos_token)


@pytest.mark.parametrize(
    "stated", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}]
)
def test_a_sentencepiece_llama_puts_its_spaces_as_in_transformers(
    steady, bases, transformers, stated
):
    shutil.copytree(bases["llama3"], "model")
    library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    library.pre_tokenizer, special = pre_tokenizers.Metaspace(), ["<unk>", "<s>", "</s>"]
    special += [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, show_progress=False
    )
    library.train([str(STORY)], trainer)
    library.pre_tokenizer, library.decoder = None, decoders.Metaspace()
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    library.normalizer = normalizers.Sequence(spaces)
    library.save("model/tokenizer.json")
    change("tokenizer.json", added_tokens=json.loads(library.to_str())["added_tokens"][:3])
    Path("model/tokenizer_config.json").unlink()
    change("tokenizer_config.json", tokenizer_class="LlamaTokenizer", **stated)
    assert_reads_alike(transformers)
    steady("export", "model", "--format=hf", "--output=out").ok()
    before, after = map(transformers.AutoTokenizer.from_pretrained, ("model", "out"))
    assert after(TEXT).input_ids == before(TEXT).input_ids


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama3", {"original_max_position_embeddings": 16}),
        ("llama3", {"rope_scaling": SCALING, "rope_theta": 9.0, "is_causal": True}),
        ("llama3", {"rope_parameters": ..., "rope_scaling": SCALING, "torch_dtype": "float32"}),
        ("qwen2", {"rope_parameters": ..., "rope_theta": 9.0, "sliding_window": 4}),
        ("qwen2", {"use_mrope": False, "rope_scaling": None, "_name_or_path": "a"}),
        ("gpt2", {"num_attention_heads": 2}),
        ("gpt2", {"n_layer": ..., "num_hidden_layers": 2, "n_ctx": 8, "n_special": 0, "top_k": 5}),
    ],
)
@torch.no_grad()
def test_a_config_means_what_it_does_in_transformers(bases, transformers, family, keys):
    shutil.copytree(bases[family], "model")
    change("config.json", **keys)
    theirs, ids = (
        transformers.AutoModelForCausalLM.from_pretrained("model"),
        torch.arange(200)[None],
    )
    network = load("model", "cpu").network
    assert_close(network(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    assert open_model("model").probe.accepts(lambda tokens: theirs(tokens).logits)
    assert open_model("model").probe.accepts(forward_of(network))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama3", {"model_type": "mistral", "sliding_window": 16}),
        ("llama3", {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9.0}}),
        ("llama3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 9.0}}),
        ("llama3", {"hidden_act": "gelu"}),
        ("llama3", {"sliding_window": 64}),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}),
        ("gpt2", {"activation_function": "gelu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
    ],
)
@torch.no_grad()
def test_what_our_gpt_does_not_compute_runs_as_transformers_own(bases, transformers, family, keys):
    shutil.copytree(bases[family], "model")
    change("config.json", layer_types=..., **keys)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("model")
    ids = torch.arange(200)[None]
    assert open_model("model").family
    assert_close(load("model", "cpu").network(ids), theirs(ids).logits)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "own code is never"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"is_causal": False}, "no causal language model"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "Check its config.json"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"attention_bias": True}, "do not fit"),
        ({"num_hidden_layers": 1}, "do not fit"),
        ({"intermediate_size": 8}, "do not fit"),
        ({"model_type": "mistral", "num_hidden_layers": 1}, "do not fit"),
        ({"model_type": "mistral", "num_hidden_layers": 3}, "do not fit"),
        ({"model_type": "mistral", "intermediate_size": 8}, "do not fit"),
    ],
)
def test_a_config_that_is_not_that_of_a_whole_causal_model_is_refused(steady, bases, keys, named):
    shutil.copytree(bases["llama3"], "model")
    change("config.json", **keys)
    steady("generate", "model").refused(named)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "qwen3"])
def test_the_gpt_computes_these_families_as_transformers_writes_them(transformers, kind):
    transformers.AutoConfig.for_model(kind, num_hidden_layers=2).save_pretrained("model")
    assert open_model("model").architecture.n_layers == 2


def test_an_output_bias_is_computed_and_a_leftover_adapter_is_refused(steady, bases, transformers):
    config = transformers.AutoConfig.from_pretrained(bases["llama3"], attention_bias=True)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    theirs.model.layers[1].self_attn.o_proj.bias.data += 1
    theirs.save_pretrained(shutil.copytree(bases["llama3"], "model"))
    ids = torch.arange(20)[None]
    assert_close(load("model", "cpu").network(ids), theirs(ids).logits)
    change("adapter_config.json", peft_type="LORA")
    steady("generate", "model").refused("PEFT adapter")


@pytest.fixture
def hub(bases, serve_hub, own_cache):
    """Serves the folder `model` under any name. A file in `away` gets no proper answer."""
    shutil.copytree(bases["qwen2"], "model")
    away = set()

    def answer(handler):
        file = Path("model", handler.path.rpartition("/")[2])
        body = file.read_bytes() if file.exists() else b""
        status = 503 if file.name in away else 200 if body else 404  # as bare as a mirror's
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "0" * 40}
        sent = body if handler.command == "GET" else b""
        handler.reply(sent, status, len(body), **headers if status == 200 else {})

    serve_hub(answer)
    return away


def test_while_the_hub_is_away_a_model_has_its_cached_files_or_is_refused(hub):
    expected = load("model", "cpu").tokenizer.conventions
    for file in ("chat_template.jinja", "generation_config.json"):
        hub.add(file)
        with pytest.raises(UserError, match=f"{file}.*cannot be reached"):
            _ = load("some/model", "cpu").tokenizer
        hub.clear()
    assert load("some/model", "cpu").tokenizer.conventions == expected
    hub.update(os.listdir("model"), ["special_tokens_map.json"])
    assert load("some/model", "cpu").tokenizer.conventions == expected


def test_the_template_file_wins_on_the_hub_too(hub):
    change("tokenizer_config.json", chat_template="the other one")
    template = load("some/model", "cpu").tokenizer.conventions.chat_template
    assert template == Path("model/chat_template.jinja").read_text()


def test_a_404_means_no_such_file_and_is_remembered(hub, steady):
    Path("model/chat_template.jinja").unlink()
    assert not steady("generate", "some/model", "--max_new_tokens=1").ok().err.count("reached")
    hub.add("chat_template.jinja")
    assert load("some/model", "cpu").tokenizer.conventions.chat_template is None
    Path("model/model.safetensors").rename("model/pytorch_model.bin")
    hub.clear()
    steady("generate", "other/model").refused("has no model.safetensors")
