"""Tiny random models that transformers has saved, each with its family's tokens and template."""

import json
from datetime import date
from pathlib import Path

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from steadygpt import seams
from tests.helpers import ROOT, STORY, Project, best_checkpoint, peer
from tests.support.trained import put_probe

# How the two families split a text into words, as their tokenizer.json files have it.
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CHATS = ROOT / "configs/texts/ferry_chats.jsonl"
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is the é川 boat?"},
    {"role": "assistant", "content": "By the steps."},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "It is 12345\nyears old. 🙂"},
]
HEADERS = (
    "{{ bos_token }}{{ 'Today: ' + strftime_now('%d %b %Y') }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
# Like Qwen3's, it writes the last answer in another way than the earlier ones.
THINKING = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('No tools') }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\n' }}{{ '(hm)' if m.role == 'assistant' and loop.last }}"
    "{{ m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SCALING = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
SCALING |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
BOS = "<|begin_of_text|>"
FAMILIES = {
    "llama3": {
        "config": ("llama", SIZES | {"rope_parameters": SCALING, "tie_word_embeddings": True}),
        "words": LLAMA3_WORDS,
        "special": [
            BOS,
            "<|end_of_text|>",
            "<|eot_id|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
        ],
        "named": {"bos_token": BOS, "eos_token": "<|eot_id|>", "chat_template": HEADERS},
        "generation": {"bos_token_id": 0, "eos_token_id": [1, 2], "do_sample": True, "top_p": 0.9},
    },
    # A base model: it has a template, and has never ended an answer.
    "qwen2": {
        "config": ("qwen2", SIZES | {"vocab_size": 448}),
        "words": QWEN_WORDS,
        "special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        "named": {"eos_token": "<|endoftext|>", "chat_template": THINKING},
        "generation": {"bos_token_id": 0, "eos_token_id": 0},
    },
    "gpt2": {
        "config": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}),
        "words": None,
        "special": ["<|endoftext|>"],
        "named": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
        "generation": {"bos_token_id": 0, "eos_token_id": 0},
    },
}


@pytest.fixture(scope="session")
def transformers():
    return peer("transformers")


def learned_tokenizer(words, special):
    library = tokenizers.Tokenizer(models.BPE(ignore_merges=BOS in special))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not words)]
    if words:
        split = pre_tokenizers.Split(tokenizers.Regex(words), "isolated")
        steps = [pre_tokenizers.Sequence([split, *steps])]
    library.pre_tokenizer, library.decoder = steps[0], decoders.ByteLevel()
    if words == QWEN_WORDS:
        library.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    library.train([str(STORY), str(CHATS)], trainer)
    if BOS in special:
        library.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, 0)]
        )
    return library


@pytest.fixture(scope="session")
def bases(tmp_path_factory, transformers):
    folders = {}
    for name, family in FAMILIES.items():
        folder = folders[name] = tmp_path_factory.mktemp(name)
        kind, sizes = family["config"]
        ids = {key: value for key, value in family["generation"].items() if key.endswith("_id")}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **{"vocab_size": 400} | sizes | ids)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        model.generation_config = transformers.GenerationConfig(**family["generation"])
        model.save_pretrained(folder)
        library = learned_tokenizer(family["words"], family["special"])
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=library, **family["named"])
        fast.save_pretrained(folder)
    return folders


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture
def shown(steady):
    """The one example that `prepare` shows for a row, with what is scored between ⟦ and ⟧."""

    def show(row):
        held_out = {"prompt": "Which row is held out?", "completion": "This other one."}
        flags = ["--data.path", write_rows("row.jsonl", [row]), "--data.tokenizer=bytes"]
        flags += ["--data.val_path", write_rows("held_out.jsonl", [held_out])]
        (example,) = steady("prepare", *flags, "--show=9", "--json").json()["examples"]
        return example

    return show


def tuning(base, *more):
    """Flags on top of the tiny config, for eight steps on the bundled chats."""
    flags = f"--model.init_from {base} --data.path {CHATS} --data.context_length 160 "
    flags += "--model.dropout 0 --model.peak_lr 0.01 --trainer.max_steps 8 --model.warmup 2"
    return [*flags.split(), *more]


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, bases, steady, session_cache):
    """A run that has tuned that family with LoRA."""
    made = {}

    def make(family):
        if family not in made:
            project = Project(tmp_path_factory.mktemp("tuned"), steady)
            project.fit(
                *tuning(bases[family], "--model.lora_rank=4", "--trainer.max_steps=48")
            ).ok()
            put_probe(best_checkpoint(project.run()))
            made[family] = project  # only now, since the fit may have skipped the test
        return made[family].run()

    return make


@pytest.fixture(autouse=True)
def one_day(monkeypatch):
    """Llama 3's template writes the date, so two runs on either side of midnight would differ."""
    today = date.today()

    class Today(date):
        @classmethod
        def today(cls):
            return today

    if seams.has_addon("chat"):
        monkeypatch.setattr("steadygpt.addons.chat.chat_template.date", Today)
