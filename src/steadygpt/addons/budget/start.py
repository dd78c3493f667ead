"""`--model.init_from auto`: the start that promises the best model of this text in the budget.

Each open model that this machine can tune is scored on a sample of the training text. Training from
scratch is judged by the counting baseline, on the same sample.
"""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadygpt.addons.budget.budget import Budget
from steadygpt.addons.budget.budget_text import text_bytes
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.recipe import FINE_TUNING_EPOCHS, Curve, along
from steadygpt.addons.pretrained import hub
from steadygpt.addons.pretrained.hf_import import WEIGHTS, HuggingFaceModel
from steadygpt.addons.verdict.ngram import kneser_ney_bits
from steadygpt.data.reading.sources import find_source
from steadygpt.data.splitting.copies import WINDOW
from steadygpt.errors import UserError
from steadygpt.inference.loading import build
from steadygpt.inference.scoring import Score
from steadygpt.support import display
from steadygpt.support.timing import stopwatch
from steadygpt.training.text.on_disk import TextOnDisk


@dataclass(frozen=True)
class Candidate:
    name: str
    parameters: float
    download_bytes: float
    is_fallback: bool = False  # weighed only if no other is


CANDIDATES = (
    Candidate("HuggingFaceTB/SmolLM2-135M", 135e6, 269e6),
    Candidate("HuggingFaceTB/SmolLM2-360M", 362e6, 724e6),
    # On English, code and Russian, SmolLM2-135M needs 17% to 32% fewer bits in the same time.
    Candidate("distilbert/distilgpt2", 82e6, 353e6, is_fallback=True),
)
FEWEST_TUNED_TOKENS = 4000  # that the budget must afford
# For each parameter, to weigh, load, check, validate and save a model. A GPU does only some sooner.
OVERHEAD_SECONDS = {True: 2.8e-7, False: 1e-7}  # by whether it is on a CPU
BYTES_PER_PARAMETER = 32  # with AdamW's state, a copy for saving, and the activations
FEWEST_BYTES, COUNTED_BYTES = 1000, 3_000_000
PIECE_BYTES, FEWEST_PIECES, MOST_PIECES = 1200, 4, 32
SCORING_SHARE = 0.02  # of the budget's FLOPs
# Our loss from scratch over the baseline's: by the run's FLOPs, and at best for a text's bytes.
BY_COMPUTE: Curve = {5e11: 0.99, 1e13: 0.91, 1e15: 0.75, 1e18: 0.55, 1e20: 0.5}
BY_TEXT: Curve = {1e4: 0.95, 1e5: 0.9, 1e6: 0.87, 1e8: 0.62, 1e10: 0.5, 1e12: 0.45}
# What tuning gains, as a share of the loss.
GAIN_PER_DOUBLING, FIRST_TOKENS, MOST_GAIN = 0.025, 2000, 0.35

log = logging.getLogger(__name__)


def choose_start(
    budget: Budget,
    make_data: Callable[[dict[str, Any]], TextOnDisk],
    machine: Machine,
    may_be_scratch: bool,
) -> str | None:
    """A model's name, or None to train from scratch. It says why."""
    corpus = make_data({"data.tokenizer": "bytes", "data.max_train_bytes": COUNTED_BYTES}).corpus
    if corpus.card.has_examples or any(each.format == "tokens" for each in corpus.card.sources):
        raise UserError(
            "model.init_from auto is for text, and not for chats or token files. "
            "Name a model, like HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    text = corpus.tokenizer.to_bytes(corpus.tokens("train"))
    if len(text) < FEWEST_BYTES:
        raise UserError(
            f"The training text has {display.size(len(text))}, which is too little to weigh models "
            "on. Use a longer text, or name a model as model.init_from."
        )
    size = len(text) if len(text) < 0.9 * COUNTED_BYTES else _whole_size(make_data({}))
    plain = budget.flops or (budget.seconds or 0) * machine.flops_per_second(0)
    affordable = _affordable_tokens(budget, machine)
    reasons = {each: _obstacle(each, affordable[each], machine) for each in CANDIDATES}
    possible = [each for each, reason in reasons.items() if not (reason or each.is_fallback)]
    per_piece = 2 * sum(each.parameters for each in possible) * PIECE_BYTES / 3
    count = min(max(FEWEST_PIECES, int(SCORING_SHARE * plain / max(1, per_piece))), MOST_PIECES)
    sample, rest = _hold_out(text, count)

    expected: dict[str | None, float] = {}
    rows = []
    if may_be_scratch:
        counted = kneser_ney_bits(rest, b"\xff".join(sample)) / sum(map(len, sample))
        expected[None] = counted * max(along(BY_COMPUTE, plain), along(BY_TEXT, size))
        rows.append(["from scratch", "", f"{expected[None]:.2f}"])
    for candidate, reason in reasons.items():
        if candidate.is_fallback and any(expected):
            continue
        if not reason and (reason := _download(candidate)) is None:
            score = _score(candidate, sample, machine)
            readable = FINE_TUNING_EPOCHS * size * score.tokens / score.bytes
            tokens = min(affordable[candidate], readable)
            gain = min(GAIN_PER_DOUBLING * math.log2(1 + tokens / FIRST_TOKENS), MOST_GAIN)
            bits = expected[candidate.name] = score.bits_per_byte * (1 - gain)
            rows.append([candidate.name, f"{score.bits_per_byte:.2f}", f"{bits:.2f}"])
        else:
            rows.append([candidate.name, "", f"left out: {reason}"])
    table = display.table(["start", "before tuning", f"expected after {budget}"], rows)
    if not expected:
        raise UserError(f"No model can be tuned here. Leave model.lora_rank out.\n{table}")
    best = min(expected, key=expected.__getitem__)
    why = (
        "which is expected to do best"
        if any(expected)
        else "since no pretrained model could be weighed"
    )
    log.info(
        "Bits per byte on %s of the training text:\n%s\nStarting from %s, %s.",
        *(display.size(sum(map(len, sample))), table, best or "scratch", why),
    )
    return best


def _score(candidate: Candidate, sample: list[bytes], machine: Machine) -> Score:
    assert machine.device
    model = build(HuggingFaceModel(candidate.name), machine.device)
    scores = [model.score(piece.decode(errors="ignore")) for piece in sample]
    nats = sum(each.loss * each.tokens for each in scores)
    return Score.from_sums(nats, sum(s.tokens for s in scores), sum(s.bytes for s in scores))


def _whole_size(data: TextOnDisk) -> int:
    sources = [find_source(name, exclude=data.reading.exclude) for name in data.reading.paths]
    return sum(text_bytes(source, True) for source in sources)


def _affordable_tokens(budget: Budget, machine: Machine) -> dict[Candidate, float]:
    """Those that each model could be tuned on."""
    if not budget.seconds:
        return {each: (budget.flops or 0) / 7 / each.parameters for each in CANDIDATES}
    rate, overhead = machine.flops_per_second(768), OVERHEAD_SECONDS[machine.is_cpu]
    seconds = budget.seconds - (stopwatch.elapsed() if machine.can_be_timed else 0)
    return {each: rate * (seconds / each.parameters - overhead) / 7 for each in CANDIDATES}


def _obstacle(candidate: Candidate, tokens: float, machine: Machine) -> str | None:
    if BYTES_PER_PARAMETER * candidate.parameters > machine.memory():
        return "too large for this memory"
    if tokens < FEWEST_TUNED_TOKENS:
        return "too slow to tune in this budget"
    return None


def _hold_out(text: bytes, count: int) -> tuple[list[bytes], bytes]:
    """Evenly spaced pieces, and the text without them.

    Their surroundings and their copies go too, since real held-out text has neither in training.
    """
    step = max(1, len(text) // count)
    length, margin = min(PIECE_BYTES, max(1, step // 8)), min(20_000, step // 20)
    starts = np.arange(step // 2, len(text), step)[:count].tolist()
    ends = [0, *(start + length + margin for start in starts)]
    kept = zip(ends, [*(start - margin for start in starts), len(text)], strict=True)
    pieces, rest = [text[s : s + length] for s in starts], b"".join(text[a:b] for a, b in kept)
    for piece in pieces:
        for start in range(0, len(piece) - WINDOW + 1, WINDOW):
            rest = rest.replace(piece[start : start + WINDOW], b"")
    return pieces, rest


def _download(candidate: Candidate) -> str | None:
    """The reason, if it is neither in the cache nor to be had."""
    is_cached = hub.is_fetched(candidate.name, WEIGHTS)
    if not is_cached:
        size = display.size(candidate.download_bytes)
        log.info(
            "Downloading %s (%s). That does not count towards the budget.", candidate.name, size
        )
    try:
        with nullcontext() if is_cached else stopwatch.uncounted():
            hub.fetch(candidate.name, WEIGHTS, "", retries=False)
            _ = HuggingFaceModel(candidate.name).tokenizer
    except UserError:
        return "it is not in the cache, and the hub does not give it"
    return None
