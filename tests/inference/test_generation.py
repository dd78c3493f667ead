import io
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from steadygpt import LanguageModel, load
from steadygpt.inference.generation import Sampling, StopStrings, continue_tokens
from steadygpt.inference.prompts import encode_prompt
from steadygpt.support.display import printable
from tests.helpers import SHAPES, random_network, tokenizer_named


class Recites(nn.Module):
    """A network that writes the given ids, whatever it reads."""

    def __init__(self, ids):
        super().__init__()
        self.ids, self.unused = iter(ids), nn.Parameter(torch.zeros(1))

    def forward(self, tokens):
        return 100.0 * nn.functional.one_hot(torch.full(tokens.shape, next(self.ids)), 257)


def reciting(ids):
    return LanguageModel(Recites(ids), tokenizer_named("bytes"), 8, start_token=10)


def tokens(network, vocab_size=50, **options):
    return list(islice(continue_tokens(network, [1, 2, 3], 12, vocab_size, seed=0, **options), 50))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("temperature", [0, 1])
def test_cached_and_uncached_agree_far_past_the_context(shape, temperature):
    network, options = random_network(shape), {"sampling": Sampling(temperature), "samples": 2}
    assert tokens(network, use_cache=True, **options) == tokens(network, use_cache=False, **options)


def test_a_padding_id_is_never_chosen_and_the_global_generator_is_left_alone():
    network, state = random_network(), torch.get_rng_state()
    chosen = tokens(network, vocab_size=5, sampling=Sampling(100), samples=9)
    assert {token for step in chosen for token in step} == set(range(5))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_k": 99}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_p": 0.8}, [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"repetition_penalty": 2}, [0.1 / 0.75, 0.25 / 0.75, 0.15 / 0.75, 0.25 / 0.75]),
    ],
)
def test_sampling_draws_with_the_right_probabilities(options, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4)
    earlier, generator = torch.ones(20_000, 2, dtype=torch.long), torch.Generator().manual_seed(0)
    chosen = Sampling(**{"temperature": 1} | options).choose(logits, earlier, generator)
    assert (chosen.flatten().bincount(minlength=4) / 20_000).tolist() == pytest.approx(
        expected, abs=0.015
    )


@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.999])
def test_top_p_draws_as_if_it_had_sorted_the_whole_vocabulary(top_p):
    logits = 3 * torch.randn(200, 1000, generator=torch.Generator().manual_seed(0))
    quick, plain = (
        Sampling(1, top_k, top_p).choose(logits, None, torch.Generator().manual_seed(0))
        for top_k in (None, 1000)
    )
    assert torch.equal(quick, plain)


def test_it_stops_at_end_of_text():
    assert reciting([*b"done", 256, *b"more"]).generate() == "done"


def test_streaming_never_gives_half_a_character():
    assert list(reciting("é川🙂".encode()).stream(max_new_tokens=7)) == ["é", "川"]


@given(st.lists(st.text("ab\n", max_size=3)), st.text("ab\n", min_size=1, max_size=4))
def test_no_part_of_a_stop_string_is_shown(pieces, stop):
    stops, shown = StopStrings([stop]), ""
    for piece in pieces:
        shown += "" if stops.stopped else stops.push(piece)
    shown += "" if stops.stopped else stops.push("", is_last=True)
    assert shown == "".join(pieces).partition(stop)[0]


def test_control_characters_do_not_reach_the_terminal(steady, monkeypatch):
    model = reciting([*"a\x1b[2J\r\x07\x9b\tb\n".encode(), 256])
    monkeypatch.setattr("steadygpt.cli.commands.generate.load", lambda *_: model)
    assert steady("generate", "any").ok().out == "a\\x1b[2J\\x0d\\x07\\x9b\tb\n\n"


def test_the_command_needs_only_the_checkpoint_and_prints_the_text_alone(
    steady, unbroken, own_cache
):
    Path("a.ckpt").write_bytes(unbroken.top_k()[-1].read_bytes())
    result = steady(
        "generate", "a.ckpt", "--prompt", "yes: no", "--seed", 1, "--max_new_tokens", 40
    ).ok()
    assert (
        result.out
        == printable("yes: no" + load(unbroken.run()).generate("yes: no", 40, seed=1)) + "\n"
    )
    assert (result.err, own_cache.exists()) == ("", False)


def test_prompts_from_a_file_from_stdin_and_one_after_another(steady, unbroken, monkeypatch):
    def generate(*arguments, typed=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        return (
            steady("generate", unbroken.run(), "--seed", 0, "--max_new_tokens", 9, *arguments)
            .ok()
            .out
        )

    expected = generate("--prompt", "The é")
    Path("prompt.txt").write_bytes("The é\r\n".encode("utf-16"))
    assert generate("--prompt_file", "prompt.txt") == expected
    assert generate("--prompt_file", "-", typed="The é\n".encode()) == expected
    assert generate("--interactive", typed="The é\nThe é\n".encode()) == 2 * expected


def test_several_samples_differ_and_each_stops_on_its_own(steady, unbroken):
    arguments = ["--prompt", "The", "--num_samples", 4, "--stop", "e", "--stop", "\\n", "--seed", 0]
    samples = steady("generate", unbroken.run(), *arguments).ok().out[:-1].split("\n---\n")
    assert len(samples) == 4 and len(set(samples)) > 1
    assert all(text.startswith("The") and not {"e", "\n"} & set(text[3:]) for text in samples)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--temperature -1", "--temperature is -1"),
        ("--top_p 0", "--top_p"),
        ("--top_k zero", "top_k"),
        ("--num_samples 0", "--num_samples"),
        ("--temprature 1", "Did you mean temperature"),
        ("--prompt a --interactive", "only one of"),
        ("--prompt_file missing.txt", "missing.txt"),
        ("--device tpu", "no device tpu"),
    ],
)
def test_mistakes_are_refused_before_any_text(steady, unbroken, arguments, named):
    assert steady("generate", unbroken.run(), *arguments.split()).refused(named).out == ""


@pytest.mark.parametrize("name", ["lightning_logs/version_7", "a.ckpt", "./nothing", "."])
def test_a_missing_model_is_named(steady, name):
    steady("generate", name).refused(name)


@pytest.mark.parametrize("ending", ["the ", "it.\n    "])
def test_a_prompt_that_ends_in_whitespace_goes_on_as_it_would_have_been_tokenized(trained, ending):
    model = load(trained("llama"), "cpu")
    start = encode_prompt(model.tokenizer, prompt := f"The old man saw {ending}", 48)
    whole = model.tokenizer.encode(f"{prompt}boat")
    assert start.ids == whole[: len(start.ids)] and whole[len(start.ids)] in start.first_tokens
    assert model.tokenizer.decode(start.ids) + start.pending == prompt


def test_the_space_after_a_prompt_begins_the_next_token(trained):
    model = load(trained("llama"), "cpu")
    logits = model.network(torch.tensor([model.tokenizer.encode("The old man saw the")]))[0, -1]
    ranked = (model.tokenizer.decode([token]) for token in logits.argsort(descending=True))
    word = next(text for text in ranked if text.startswith(" "))
    assert model.generate("The old man saw the ", 1, temperature=0) == word[1:]


def test_only_the_end_of_a_long_prompt_is_encoded(trained, story):
    tokenizer = load(trained("llama"), "cpu").tokenizer
    ids = encode_prompt(tokenizer, text := story.strip(), 48).ids
    assert len(ids) < 999 and ids[-48:] == tokenizer.encode(text)[-48:]


def test_a_loaded_network_still_trains_after_a_text_has_outgrown_its_rope_table(monkeypatch):
    monkeypatch.setattr("steadygpt.model.gpt.FIRST_ROPE_POSITIONS", 4)
    network = random_network("llama")
    tokens(network, sampling=Sampling(), is_for_inference=True)
    ids = torch.tensor([[1, 2, 3]])
    network.loss(ids, ids).backward()
