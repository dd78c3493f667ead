"""`--model.init_from auto`: the start that promises the best model of this text in the budget.

A start is either an open model (a candidate) or random weights (scratch). Each candidate that this
machine can tune is scored on a sample: some pieces of the training text. Scratch is judged by the
counting baseline, an n-gram model of the rest of the text, on the same sample. To weigh a start is
to predict its loss after training.
"""

import logging
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from steadygpt.addons.budget.budget import Budget
from steadygpt.addons.budget.budget_text import MakeData, measure_sources
from steadygpt.addons.budget.fine_tuning import FINE_TUNING_EPOCHS
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.rules import BYTES_PER_TOKEN, FLOPS_PER_WEIGHT, Curve, along
from steadygpt.addons.pretrained import hub
from steadygpt.addons.pretrained.hf_import import WEIGHTS, HuggingFaceModel
from steadygpt.addons.verdict.ngram import kneser_ney_bits
from steadygpt.data.splitting.copies import WINDOW
from steadygpt.errors import UserError
from steadygpt.inference.loading import build
from steadygpt.inference.scoring import Score
from steadygpt.support import display
from steadygpt.support.timing import stopwatch


@dataclass(frozen=True)
class Candidate:
    """An open model that a run may start from."""

    name: str
    parameters: float
    download_bytes: float
    is_fallback: bool = False  # weighed only if no other candidate could be


CANDIDATES = (
    Candidate("HuggingFaceTB/SmolLM2-135M", 135e6, 269e6),
    Candidate("HuggingFaceTB/SmolLM2-360M", 362e6, 724e6),
    # On English, code and Russian, SmolLM2-135M needs 17% to 32% fewer bits in the same time.
    Candidate("distilbert/distilgpt2", 82e6, 353e6, is_fallback=True),
)
FEWEST_TUNED_TOKENS = 4000  # that the budget must afford
# For each parameter, to weigh, load, check, validate and save a model. A GPU does only some sooner.
OVERHEAD_SECONDS_PER_PARAMETER = {"cpu": 2.8e-7, "gpu": 1e-7}
USUAL_WIDTH = 768  # of such a model, which decides its precision
BYTES_PER_PARAMETER = 32  # with AdamW's state, a copy for saving, and the activations
FEWEST_BYTES = 1000
COUNTED_BYTES = 3_000_000  # the most text that the baseline learns from
# The sample that every start is scored on has pieces from all through the text.
PIECE_BYTES = 1200
FEWEST_PIECES = 4
MOST_PIECES = 32
SCORING_SHARE = 0.02  # of the budget's FLOPs
# Our loss from scratch over the baseline's: by the run's FLOPs, and at best for a text's bytes.
LOSS_RATIO_BY_FLOPS: Curve = {5e11: 0.99, 1e13: 0.91, 1e15: 0.75, 1e18: 0.55, 1e20: 0.5}
LOSS_RATIO_BY_TEXT_BYTES: Curve = {1e4: 0.95, 1e5: 0.9, 1e6: 0.87, 1e8: 0.62, 1e10: 0.5, 1e12: 0.45}
# What tuning gains, as a share of the loss.
GAIN_PER_DOUBLING = 0.025  # of the tuned tokens
FIRST_TOKENS = 2000  # which give the first such gain
MOST_GAIN = 0.35

log = logging.getLogger(__name__)


class _Prospect(NamedTuple):
    """What one way to start promises, in bits per byte."""

    model: str | None  # None is from scratch
    expected_bits: float | None = None  # after training. None if it could not be weighed
    untuned_bits: float | None = None
    obstacle: str | None = None

    def as_row(self) -> list[str]:
        """Return its cells in the printed table."""
        name = self.model or "from scratch"
        if self.obstacle:
            return [name, "", f"left out: {self.obstacle}"]
        untuned = "" if self.untuned_bits is None else f"{self.untuned_bits:.2f}"
        return [name, untuned, f"{self.expected_bits:.2f}"]


def choose_start(
    budget: Budget, make_data: MakeData, machine: Machine, may_be_scratch: bool
) -> str | None:
    """Return the model that promises the lowest loss, or None to train from scratch.

    A table of the predicted losses is printed. `may_be_scratch` is false with LoRA, which needs a
    trained model.
    """
    reading = make_data({}).reading
    sizes = measure_sources(reading, budget.seconds or math.inf, machine)
    training_sizes = sizes[: len(reading.paths)]  # the validation and test sources come after
    estimated_bytes = sum(size.text_bytes for size in training_sizes)
    text = _training_text(make_data)
    # `text` is cut to about `COUNTED_BYTES`. If it comes near that, the estimate gives the size.
    is_whole_text = len(text) < 0.9 * COUNTED_BYTES
    whole_bytes = len(text) if is_whole_text else estimated_bytes
    # The width only selects the precision, and 0 stands for a narrow network from scratch.
    budget_flops = budget.flops or (budget.seconds or 0) * machine.flops_per_second(width=0)
    affordable_tokens = _affordable_tokens(budget, machine)
    obstacles = {  # for each pretrained model, why it cannot be tuned here, or None
        candidate: _obstacle(candidate, tokens, machine)
        for candidate, tokens in affordable_tokens.items()
    }
    sample, rest = _hold_out(text, _piece_count(obstacles, budget_flops))

    prospects = []
    if may_be_scratch:
        prospects.append(_weigh_scratch(sample, rest, budget_flops, whole_bytes))
    for candidate, obstacle in obstacles.items():
        if candidate.is_fallback and _has_weighed_a_model(prospects):
            continue  # a weaker model, which is tried only if no other could be scored
        obstacle = obstacle or _download(candidate)  # the download gives None, or why it failed
        if obstacle:
            prospects.append(_Prospect(candidate.name, obstacle=obstacle))
        else:
            score = _score(candidate, sample, machine)
            prospects.append(
                _weigh_candidate(candidate, score, affordable_tokens[candidate], whole_bytes)
            )
    return _announce_best(prospects, budget, sample_bytes=sum(map(len, sample)))


def _training_text(make_data: MakeData) -> bytes:
    """Return the training text, or an evenly spread sample of a large one.

    Chats, token files and a very short text are refused, since models cannot be compared on them.
    """
    # The byte tokenizer needs no training, and its tokens are the text itself.
    corpus = make_data({"data.tokenizer": "bytes", "data.max_train_bytes": COUNTED_BYTES}).corpus
    has_token_files = any(source.format == "tokens" for source in corpus.card.sources)
    if corpus.card.has_examples or has_token_files:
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
    return text


def _affordable_tokens(budget: Budget, machine: Machine) -> dict[Candidate, float]:
    """Return how many tokens the budget could tune each candidate on.

    The number is negative where loading and saving the candidate would outlast the budget.
    """
    # Training takes flops = FLOPS_PER_WEIGHT * weights * tokens, which is solved for the tokens.
    if not budget.seconds:
        tokens_times_weights = (budget.flops or 0) / FLOPS_PER_WEIGHT
        return {candidate: tokens_times_weights / candidate.parameters for candidate in CANDIDATES}
    flops_per_second = machine.flops_per_second(USUAL_WIDTH)
    overhead_per_weight = OVERHEAD_SECONDS_PER_PARAMETER["cpu" if machine.is_cpu else "gpu"]
    # Several processes must all reach the same plan, so they do not read the clock.
    seconds_left = budget.seconds - (stopwatch.elapsed() if machine.can_be_timed else 0)
    tokens = {}
    for candidate in CANDIDATES:
        training_seconds_per_weight = seconds_left / candidate.parameters - overhead_per_weight
        budget_flops_per_weight = flops_per_second * training_seconds_per_weight
        tokens[candidate] = budget_flops_per_weight / FLOPS_PER_WEIGHT
    return tokens


def _obstacle(candidate: Candidate, affordable_tokens: float, machine: Machine) -> str | None:
    """Say why this machine cannot tune the candidate within the budget, if it cannot."""
    if BYTES_PER_PARAMETER * candidate.parameters > machine.memory():
        return "too large for this memory"
    if affordable_tokens < FEWEST_TUNED_TOKENS:
        return "too slow to tune in this budget"
    return None


def _piece_count(obstacles: dict[Candidate, str | None], budget_flops: float) -> int:
    """Return how many pieces of text to score the models on, for a small share of the budget.

    `obstacles` says for each candidate why it cannot be tuned, or None if it can. The cost counts
    those that can, except fallback models, which are scored only if all others fail.
    """
    scored_parameters = sum(
        candidate.parameters
        for candidate, obstacle in obstacles.items()
        if not obstacle and not candidate.is_fallback
    )
    # A forward pass takes 2 FLOPs for each parameter and token.
    flops_per_piece = 2 * scored_parameters * PIECE_BYTES / BYTES_PER_TOKEN
    affordable_pieces = int(SCORING_SHARE * budget_flops / max(1, flops_per_piece))
    return min(max(FEWEST_PIECES, affordable_pieces), MOST_PIECES)


def _hold_out(text: bytes, count: int) -> tuple[list[bytes], bytes]:
    """Cut `count` evenly spaced pieces out of a text. Return them, and the text without them.

    The baseline learns from the rest, and must not have seen the pieces. So a margin around each
    piece is taken out too, and any copy of it elsewhere in the text.
    """
    spacing = max(1, len(text) // count)
    # Of a short text, the pieces take at most an eighth, and their margins a tenth.
    piece_bytes = min(PIECE_BYTES, max(1, spacing // 8))
    margin_bytes = min(20_000, spacing // 20)
    pieces = []
    kept_parts = []
    kept_from = 0
    piece_starts = range(spacing // 2, len(text), spacing)[:count]
    for start in piece_starts:
        pieces.append(text[start : start + piece_bytes])
        kept_parts.append(text[kept_from : start - margin_bytes])
        kept_from = start + piece_bytes + margin_bytes
    kept_parts.append(text[kept_from:])

    rest = b"".join(kept_parts)
    # Delete the copies: cut each piece into chunks of `WINDOW` bytes, and remove each chunk.
    for piece in pieces:
        for start_in_piece in range(0, len(piece) - WINDOW + 1, WINDOW):
            chunk = piece[start_in_piece : start_in_piece + WINDOW]
            rest = rest.replace(chunk, b"")
    return pieces, rest


def _weigh_scratch(
    sample: list[bytes], rest: bytes, budget_flops: float, whole_bytes: int
) -> _Prospect:
    """Predict the loss from scratch, by scaling an n-gram baseline's loss on the sample.

    The baseline learns from `rest`, the text without the sample. `whole_bytes` is the size of the
    full training text.
    """
    joined_pieces = b"\xff".join(sample)  # with a byte that no UTF-8 text holds
    baseline_bits_per_byte = kneser_ney_bits(rest, joined_pieces) / sum(map(len, sample))
    # Whichever is scarcer, the compute or the text, sets the ratio of the two losses.
    ratio_by_compute = along(LOSS_RATIO_BY_FLOPS, budget_flops)
    ratio_by_text = along(LOSS_RATIO_BY_TEXT_BYTES, whole_bytes)
    loss_ratio = max(ratio_by_compute, ratio_by_text)
    return _Prospect(None, expected_bits=baseline_bits_per_byte * loss_ratio)


def _download(candidate: Candidate) -> str | None:
    """Fetch a candidate's weights and tokenizer. Return None, or the reason why that failed."""
    is_cached = hub.is_fetched(candidate.name, WEIGHTS)
    if not is_cached:
        size = display.size(candidate.download_bytes)
        log.info(
            "Downloading %s (%s). That does not count towards the budget.", candidate.name, size
        )
    try:
        with nullcontext() if is_cached else stopwatch.uncounted():
            hub.fetch(candidate.name, WEIGHTS, remedy="", retries=False)
            _ = HuggingFaceModel(candidate.name).tokenizer  # this property fetches the tokenizer
    except UserError:  # either fetch has failed, and the run can still start another way
        return "it is not in the cache, and the hub does not give it"
    return None


def _score(candidate: Candidate, sample: list[bytes], machine: Machine) -> Score:
    """Load a candidate, and score it on all the pieces of the sample together."""
    assert machine.device
    model = build(HuggingFaceModel(candidate.name), machine.device)
    scores = [model.score(piece.decode(errors="ignore")) for piece in sample]
    # A score's loss is a mean over its tokens, so multiplying gives the sum.
    nats = sum(score.loss * score.tokens for score in scores)
    tokens = sum(score.tokens for score in scores)
    size_bytes = sum(score.bytes for score in scores)
    return Score.from_sums(nats, tokens, size_bytes)


def _weigh_candidate(
    candidate: Candidate, score: Score, affordable_tokens: float, whole_bytes: int
) -> _Prospect:
    """Predict a model's loss after tuning, from its score before and the tokens it will get."""
    # Tuning ends after `FINE_TUNING_EPOCHS`, even if the budget affords more tokens.
    readable_bytes = FINE_TUNING_EPOCHS * whole_bytes
    readable_tokens = readable_bytes * score.tokens / score.bytes  # by this model's tokenizer
    tuned_tokens = min(affordable_tokens, readable_tokens)
    # Each doubling of the tuned tokens takes the same share off the loss.
    doublings = math.log2(1 + tuned_tokens / FIRST_TOKENS)
    gain = min(GAIN_PER_DOUBLING * doublings, MOST_GAIN)
    expected_bits = score.bits_per_byte * (1 - gain)
    return _Prospect(candidate.name, expected_bits, untuned_bits=score.bits_per_byte)


def _has_weighed_a_model(prospects: list[_Prospect]) -> bool:
    """Tell whether any pretrained model has been scored. Scratch has no `model`."""
    return any(prospect.model and not prospect.obstacle for prospect in prospects)


def _announce_best(prospects: list[_Prospect], budget: Budget, sample_bytes: int) -> str | None:
    """Print each option's predicted loss. Return the best model's name, or None for scratch."""
    rows = [prospect.as_row() for prospect in prospects]
    table = display.table(["start", "before tuning", f"expected after {budget}"], rows)
    expected_bits = {
        prospect.model: prospect.expected_bits
        for prospect in prospects
        if prospect.expected_bits is not None
    }
    if not expected_bits:  # no model could be scored, and LoRA has ruled out scratch
        raise UserError(f"No model can be tuned here. Leave model.lora_rank out.\n{table}")
    best = min(expected_bits, key=lambda model: expected_bits[model])
    if _has_weighed_a_model(prospects):
        why = "which is expected to do best"
    else:
        why = "since no pretrained model could be weighed"
    log.info(
        "Bits per byte on %s of the training text:\n%s\nStarting from %s, %s.",
        display.size(sample_bytes),
        table,
        best or "scratch",
        why,
    )
    return best
