"""How much of what a model writes is copied from its training text."""

import math
import time
from dataclasses import dataclass
from itertools import islice

import numpy as np

from steadygpt.data.copies import MOST_COPIES
from steadygpt.data.corpus import Corpus
from steadygpt.data.passages import Passages, stretches
from steadygpt.inference.generation import Sampling, continue_tokens
from steadygpt.inference.language_model import LanguageModel
from steadygpt.model.probe import evaluating
from steadygpt.model.size import count_parameters

PASSAGE_BYTES = 50  # about ten words, which ordinary writing seldom repeats by chance
PROMPT_TOKENS, MOST_PASSAGES_IN_A_SAMPLE = 8, 8
WRITING_SHARE = 0.8  # of the time. The rest is for the search


@dataclass(frozen=True)
class Recitation:
    share: float
    longest: str
    sampled_bytes: int
    searched_share: float  # of the training text


def measure_recitation(model: LanguageModel, corpus: Corpus, seconds: float) -> Recitation | None:
    """Each sample goes on from a few words of the training text. None if the time is too short.

    What stands in that text very often is boilerplate, and does not count.
    """
    began, text, tokenizer = time.perf_counter(), corpus.held["train"], model.tokenizer
    amount, samples = corpus.card.parts["train"], 16 if count_parameters(model.network) < 2e7 else 4
    length = math.ceil(PASSAGE_BYTES * amount.scored_tokens / max(1, amount.bytes))
    starts = np.linspace(0, max(0, len(text) - 2 * length), samples, endpoint=False).astype(int)
    prompts = [
        [*tokenizer.opening, *row] for row in text.read(starts.tolist(), PROMPT_TOKENS).tolist()
    ]
    sizes, written = (model.context_length, tokenizer.vocab_size), []
    with evaluating(model.network):
        steps = continue_tokens(
            model.network, prompts, *sizes, Sampling(), seed=0, opening=tokenizer.opening
        )
        for tokens in islice(steps, MOST_PASSAGES_IN_A_SAMPLE * length):
            written.append(tokens)
            if time.perf_counter() - began > WRITING_SHARE * seconds:
                break
    if len(written) < 1.25 * length or len(text) < length:
        return None
    rows = np.array(written).T  # (samples, tokens)
    passages = Passages(rows, length)
    for searched in passages.search(text):  # noqa: B007
        if time.perf_counter() - began > seconds:
            break
    copied = tokenizer.token_bytes[rows[passages.covered(MOST_COPIES)]].sum()
    total = int(tokenizer.token_bytes[rows].sum())
    pieces = [
        row[first : last + length - 1]
        for row, flags in zip(rows, passages.found(MOST_COPIES), strict=True)
        for first, last in stretches(flags)
    ]
    longest = tokenizer.decode(max(pieces, key=len, default=())).strip("\ufffd")
    return Recitation(float(copied / max(1, total)), longest, total, searched / len(text))
