"""How much of its training text a model writes word for word.

Greedy writing goes on with a text for as long as the likeliest next token is the true one. So one
forward pass over training examples shows all that it would recite of them, and nothing is sampled.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steadygpt.addons.verdict.passages import Flags, stretches
from steadygpt.data.corpus import Corpus
from steadygpt.data.splitting.hashing import PassageHashes
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import is_head_of_features
from steadygpt.model.probe import evaluating
from steadygpt.seams.examples import ExampleWindows

PASSAGE_BYTES = 50  # about ten words, which a model seldom gets right without knowing them
PIECE_TOKENS = 256  # of a text that is too long to check whole
LEAD_IN_TOKENS = 32  # that stand before a repeated line, and before each window's first new token

# How many tokens are checked. A forward pass costs a third of training, so 6% is 2% of its time.
FEWEST_TOKENS = 1024
MOST_TOKENS = 20_000
SHARE_OF_TRAINED_TOKENS = 0.06
FREE_FLOPS = 1e9

# A model learns repeated lines first, and an even sample of a long text may hold none of them.
FEWEST_COPIES = 3
SHORTEST_LINE_BYTES = 20
LONGEST_LINE_BYTES = 400
SEARCHED_PER_CHECKED_TOKEN = 200

BATCH_TOKENS = 1024


@dataclass
class Recitation:
    """What was checked, and what the model recited of it."""

    checked_bytes: int = 0
    is_whole_text: bool = False
    recited_bytes: int = 0
    longest: str = ""
    checked_answers: int = 0
    recited_answers: int = 0
    lines: dict[str, int] = field(default_factory=dict)  # repeated and recited, with their copies

    @property
    def share(self) -> float:
        return self.recited_bytes / max(1, self.checked_bytes)


@dataclass
class _Example:
    """Some training tokens, of which the model is to write those that are compared."""

    tokens: Tokens
    is_compared: Flags
    is_chat: bool = False


def tokens_to_check(forward_flops_per_token: float, trained_tokens: float) -> int:
    """Return how many tokens a run can afford to check. It uses no clock, so a run repeats."""
    free_tokens = FREE_FLOPS / max(1, forward_flops_per_token)
    affordable = max(FEWEST_TOKENS, free_tokens, SHARE_OF_TRAINED_TOKENS * trained_tokens)
    return int(min(affordable, MOST_TOKENS))


def measure_recitation(model: LanguageModel, corpus: Corpus, token_count: int) -> Recitation:
    """Check an even sample of that many training tokens, and the text's most repeated lines."""
    lines = []
    if windows := corpus.example_windows("train", model.context_length):
        tokens_per_chat = windows.mean_tokens / corpus.card.example_sides
        chat_count = max(1, int(token_count / max(1, tokens_per_chat)))
        examples, is_whole_text = _sample_chats(windows, model.tokenizer, chat_count)
    else:
        examples, is_whole_text = _sample_text(corpus.held["train"], token_count)
        lines = _recited_lines(model, corpus, token_count)

    found = Recitation(is_whole_text=is_whole_text)
    found.lines = {model.tokenizer.decode(line).strip(): copies for line, copies in lines}
    for example, is_right in zip(examples, _right_tokens(model, examples), strict=True):
        sizes = model.tokenizer.token_bytes[example.tokens]
        is_recited = _in_long_passages(is_right, sizes)
        for line, _ in lines:
            is_recited |= _in_copies_of(line, example.tokens) & example.is_compared
        for start, end in stretches(example.is_compared) if example.is_chat else ():
            found.checked_answers += 1
            if is_right[start:end].all():  # however short it is
                found.recited_answers += 1
                is_recited[start:end] = True
        found.checked_bytes += int(sizes[example.is_compared].sum())
        found.recited_bytes += int(sizes[is_recited].sum())
        for start, end in stretches(is_recited):
            passage = model.tokenizer.decode(example.tokens[start:end]).strip("\ufffd")
            found.longest = max(found.longest, passage, key=len)
    return found


def _in_long_passages(is_right: Flags, sizes: Tokens) -> Flags:
    """Flag the tokens in each run of right ones that is long enough to count."""
    flags = np.zeros_like(is_right)
    for start, end in stretches(is_right):
        flags[start:end] = sizes[start:end].sum() >= PASSAGE_BYTES
    return flags


def _in_copies_of(line: Tokens, tokens: Tokens) -> Flags:
    """Flag the tokens in each copy of the line."""
    flags = np.zeros(len(tokens), bool)
    for start in np.flatnonzero(tokens == line[0]):
        if np.array_equal(tokens[start : start + len(line)], line):
            flags[start : start + len(line)] = True
    return flags


# What is checked


def _sample_text(text: TokenChain, token_count: int) -> tuple[list[_Example], bool]:
    """Return evenly spaced pieces of the text, and whether they are all of it."""
    is_whole = len(text) <= token_count
    if is_whole:
        pieces = text.read([0], len(text))
    else:
        starts = np.linspace(0, len(text) - PIECE_TOKENS, token_count // PIECE_TOKENS)
        pieces = text.read(starts.astype(int).tolist(), PIECE_TOKENS)
    is_compared = np.arange(pieces.shape[1]) > 0
    return [_Example(piece, is_compared) for piece in pieces], is_whole


def _sample_chats(
    windows: ExampleWindows, tokenizer: Tokenizer, chat_count: int
) -> tuple[list[_Example], bool]:
    """Return evenly spaced chats, and whether they are all. A pair gives its chosen side."""
    total = len(windows) // windows.length
    count = min(total, chat_count)
    examples = []
    for number in np.linspace(0, total - 1, count).round().astype(int).tolist():
        row = windows.read([number * windows.length], windows.length)[0]
        tokens = np.maximum(row, ~row)  # one that is not scored is stored as its complement
        is_compared = row >= 0
        is_compared[0] = False
        is_chat = not is_compared[1:2].any()  # a plain document among chats has no prompt
        for start, end in stretches(is_compared):
            # An answer is given away whether or not the model ends its turn after it.
            while end > start and not _has_words(tokenizer, tokens[end - 1]):
                end -= 1
                is_compared[end] = False
        if is_compared.any():
            length = np.flatnonzero(is_compared)[-1] + 1
            examples.append(_Example(tokens[:length], is_compared[:length], is_chat))
    return examples, count == total


def _has_words(tokenizer: Tokenizer, token: int) -> bool:
    return bool(tokenizer.token_bytes[token] and tokenizer.decode([token]).strip())


def _recited_lines(
    model: LanguageModel, corpus: Corpus, token_count: int
) -> list[tuple[Tokens, int]]:
    """Return the repeated lines that the model finishes from their first half, and their copies."""
    text = corpus.tokens("train", count=SEARCHED_PER_CHECKED_TOKEN * token_count)
    lines = []
    examples = []
    tokens_left = token_count // 2
    for start, end, copies in _repeated_lines(text, model.tokenizer):
        first = max(0, start - LEAD_IN_TOKENS)
        tokens_left -= end - first
        if tokens_left < 0:
            break
        lines.append((text[start:end], copies))
        is_second_half = np.arange(first, end) >= (start + end + 1) // 2
        examples.append(_Example(text[first:end], is_second_half))
    right = _right_tokens(model, examples)
    return [
        line
        for line, example, is_right in zip(lines, examples, right, strict=True)
        if is_right.any() and np.array_equal(is_right, example.is_compared)
    ]


def _repeated_lines(text: Tokens, tokenizer: Tokenizer) -> Iterator[tuple[int, int, int]]:
    """Yield each one's first start and end, and its number of copies, most repeated first."""
    ends_line = np.array(["\n" in piece for piece in tokenizer.token_texts])
    ends_line[tokenizer.end_of_text] = True
    ends = np.append(np.flatnonzero(ends_line[text]), len(text))
    starts = np.append(0, ends[:-1] + 1)
    bytes_before = np.append(0, tokenizer.token_bytes[text].cumsum())
    sizes = bytes_before[ends] - bytes_before[starts]
    has_its_size = (sizes >= SHORTEST_LINE_BYTES) & (sizes <= LONGEST_LINE_BYTES)
    starts = starts[has_its_size]
    ends = ends[has_its_size]
    hashes = PassageHashes(text).between(starts, ends)
    _, firsts, copies = np.unique(hashes, return_index=True, return_counts=True)
    for kind in np.argsort(-copies, kind="stable")[: (copies >= FEWEST_COPIES).sum()]:
        yield int(starts[firsts[kind]]), int(ends[firsts[kind]]), int(copies[kind])


# The forward pass


def _right_tokens(model: LanguageModel, examples: list[_Example]) -> list[Flags]:
    """Flag each example's compared tokens that are the model's likeliest."""
    right = [np.zeros(len(example.tokens), bool) for example in examples]
    windows = [
        (number, inputs, places)
        for number, example in enumerate(examples)
        for inputs, places in _windows(example, model)
    ]
    windows.sort(key=lambda window: len(window[1]))  # so that a batch has little padding
    with torch.no_grad(), evaluating(model.network) as device:
        while windows:
            batch_size = max(1, BATCH_TOKENS // len(windows[-1][1]))
            batch = [windows.pop() for _ in range(min(batch_size, len(windows)))]
            padded = pad_sequence([inputs for _, inputs, _ in batch], batch_first=True)
            likeliest = _likeliest(model.network, padded.to(device), model.tokenizer.vocab_size)
            for (number, inputs, places), row in zip(batch, likeliest.cpu().numpy(), strict=True):
                written = row[len(inputs) - len(places) : len(inputs)]
                right[number][places] = written == examples[number].tokens[places]
    return [flags & example.is_compared for flags, example in zip(right, examples, strict=True)]


def _windows(example: _Example, model: LanguageModel) -> Iterator[tuple[Tensor, Tokens]]:
    """Yield inputs that fit the context, each with the places that its last outputs predict."""
    lead_in = min(LEAD_IN_TOKENS, model.context_length // 2)
    start = 0
    first_new = 1
    while first_new < len(example.tokens):
        end = min(start + model.context_length, len(example.tokens) - 1)
        inputs = torch.tensor(example.tokens[start:end].tolist())
        if model.tokenizer.opening and not example.is_chat:  # as in training
            inputs[0] = model.tokenizer.opening[0]
        yield inputs, np.arange(first_new, end + 1)
        first_new = end + 1
        start = end - lead_in


def _likeliest(network: nn.Module, inputs: Tensor, vocab_size: int) -> Tensor:
    """Return the likeliest next token, (batch, time), for inputs (batch, time)."""
    is_sharded = hasattr(network, "reshard")  # its weights are gathered only in its `forward`
    if is_sharded or not (isinstance(network, GPT) and is_head_of_features(network)):
        return network(inputs)[..., :vocab_size].argmax(-1)
    # A long chat's logits would take gigabytes at once.
    parts = network.features(inputs).split(max(1, BATCH_TOKENS // len(inputs)), dim=1)
    return torch.cat([network.head(part)[..., :vocab_size].argmax(-1) for part in parts], dim=1)
