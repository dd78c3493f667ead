"""What a model and all its bases were trained on. Fine-tunes and exports hand it on.

A lineage is published with an export, so it holds no text:
    training_sets: the `tokens_sha256` of each training set that is known, the newest first
    has_unknown_text: whether it was also trained on other text, as a downloaded model was
    recites: whether it or a base recited anything. None unless all of them were checked
    recitation: what the check of these very weights found, in words

A base is the model that a fine-tune began from. To recite is to write training text word for word.
A stored model is a checkpoint or a Hugging Face folder. A checkpoint's `extras` describe
its run, in which the card, `data`, describes the training text.
"""

import json
import logging
from typing import Any

from steadygpt.addons.verdict.recitation import FEWEST_TOKENS, MOST_TOKENS, measure_recitation
from steadygpt.addons.verdict.verdict import Verdict
from steadygpt.data.cached_corpus import cached_corpus
from steadygpt.data.card import DataCard
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.loading import build
from steadygpt.model.size import count_parameters
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import read_record
from steadygpt.seams.examples import can_read_examples
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support import display
from steadygpt.support.devices import choose_device

Lineage = dict[str, Any]

LINEAGE = "steadygpt_lineage.json"  # in an export
CHECKING_FLOPS = 2e12  # for each training set of an export: about ten seconds on a laptop
_FROM_SCRATCH = {"training_sets": [], "has_unknown_text": False, "recites": False}

log = logging.getLogger(__name__)


# Reading what is stored


def lineage_of(model: StoredModel) -> Lineage:
    """Return the lineage from what is stored, without running the model."""
    return _lineage_with(model, _verdict_on(model))


def in_current_form(stored: dict[str, Any]) -> Lineage:
    """Upgrade a stored lineage, the record of what a model was trained on, to the current format.

    One from an earlier release, or the empty one of a downloaded model, gets `has_unknown_text`.
    """
    is_current = "has_unknown_text" in stored
    if is_current:
        return stored
    # An earlier release wrote `recites: false` without a full check, so false becomes None.
    return {
        "training_sets": stored.get("training_sets", []),
        "has_unknown_text": True,
        "recites": stored.get("recites") or None,
    }


def _lineage_with(model: StoredModel, verdict: Verdict) -> Lineage:
    """Return the training history (lineage) of the model's base, with its own training added.

    `verdict` tells whether the model itself recites, that is, writes training text word for word.
    """
    base = _inherited_lineage(model)
    if not isinstance(model, Checkpoint):  # an export's stored lineage includes its own training
        return {"recitation": ""} | base  # "" if it has no sentence on a check for reciting
    training_set = _training_set_of(model)  # a hash, or None if the text is unknown
    training_sets = base["training_sets"]
    if training_set:
        training_sets = [training_set, *training_sets]
    return {
        "training_sets": list(dict.fromkeys(training_sets)),  # without repeats
        "has_unknown_text": base["has_unknown_text"] or not training_set,
        "recites": _either_recites(verdict.recites, base["recites"]),
        "recitation": verdict.recitation(),
    }


def _either_recites(model_recites: bool | None, base_recites: bool | None) -> bool | None:
    """Return True if either recites, None if either was not checked, and otherwise False."""
    if model_recites or base_recites:
        return True
    if model_recites is None or base_recites is None:
        return None
    return False


def _training_set_of(model: StoredModel) -> str | None:
    """Return the hash of the tokens that a checkpoint was trained on.

    It is None for any other model, and for a run with the user's own DataModule.
    """
    card = model.extras.get("data") if isinstance(model, Checkpoint) else None
    return card["tokens_sha256"] if card else None


def _inherited_lineage(model: StoredModel) -> Lineage:
    """Return the training history of a checkpoint's base model, or that stored in an export."""
    if not isinstance(model, Checkpoint):
        return in_current_form(_read_lineage_file(model))
    stored_base = model.extras.get("request", {}).get("base")  # saved as a fine-tune starts
    if stored_base:
        return in_current_form(stored_base)
    # No base's lineage is stored. The run either began from scratch, or from a base of which
    # nothing is known. Under a Trainer of the user's own, only the hyperparameters tell which.
    run_settings = model.extras.get("settings", {}).get("model")
    settings = run_settings or model.contents.get("hyper_parameters")
    has_unknown_base = settings and settings.get("init_from")
    # `in_current_form({})` is the lineage of a model whose training text is unknown.
    return in_current_form({}) if has_unknown_base else _FROM_SCRATCH


def _read_lineage_file(model: StoredModel) -> dict[str, Any]:
    """Read the lineage in a model's folder. A model that we did not export has an empty one."""
    file = model.path / LINEAGE
    if not file.is_file():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"The {file.name} of {model.name} is not valid JSON ({error}). Fetch it again."
        ) from None


def _record_of(model: StoredModel) -> dict[str, Any]:
    """Read the `run.json` of the run that holds a checkpoint. Any other model's is empty."""
    # `holding` gives None for a checkpoint that was copied out of its run's folder.
    run = RunFolder.holding(model.path) if isinstance(model, Checkpoint) else None
    return read_record(run) if run else {}


def _verdict_on(model: StoredModel) -> Verdict:
    """Return the run's verdict if it checked these very weights, and otherwise an empty one.

    A run checks only its best or its last checkpoint, which says nothing of its others.
    """
    record = _record_of(model)
    verdict = Verdict.of(record)
    if not verdict or not isinstance(model, Checkpoint):
        return Verdict()
    checked_step = record["best_step"] if verdict.checked_best else record["step"]
    if model.step != checked_step:
        return Verdict()
    verdict.checked_best = True  # so that its sentences say "It", and not "The last checkpoint"
    return verdict


# Checking a model for an export


def checked_lineage(model: StoredModel, network: str | None) -> Lineage:
    """Return the training history to export, after testing the model for memorized text.

    It is run on each cached training set that has no conclusive result yet. What it recites word
    for word is logged, and never exported. `network` names a user's own network class.
    """
    training_set = _training_set_of(model)
    run_verdict = _verdict_on(model)
    # Each verdict is keyed by the hash of the training set that it has checked. A new check of the
    # model's own set replaces the run's verdict.
    verdicts = {training_set: run_verdict}
    verdicts.update(_check_recitation_of_sets(model, network, _unsettled_sets(model, run_verdict)))
    for verdict in verdicts.values():
        quotations = verdict.quotations()
        if quotations:
            log.warning("\n".join(["The model recites.", *map(display.printable, quotations)]))

    lineage = _lineage_with(model, verdicts[training_set])
    if any(verdict.recites for verdict in verdicts.values()):  # also on the sets of its bases
        lineage["recites"] = True
    return lineage


def _unsettled_sets(model: StoredModel, run_verdict: Verdict) -> list[str]:
    """Return the hashes of the training sets that the model must still be tested on.

    The test is whether it recites them word for word. Its own set needs none if its run found that
    it does, or checked all the text. Its base models' sets need none if their result is known.
    """
    unsettled = []
    training_set = _training_set_of(model)
    is_settled = run_verdict.recites or run_verdict.checked_whole_text
    if training_set and not is_settled:
        unsettled.append(training_set)
    base = _inherited_lineage(model)
    if base["recites"] is None:
        unsettled += [base_set for base_set in base["training_sets"] if base_set != training_set]
    return unsettled


def _check_recitation_of_sets(
    stored: StoredModel, network_class: str | None, training_sets: list[str]
) -> dict[str, Verdict]:
    """Check whether the model recites each of these training sets, which are given as hashes.

    Return a verdict for each by its hash. A set that cannot be read from the cache gets none.
    """
    verdicts = {}
    model = None  # built only if there is something to check
    for tokens_sha256 in training_sets:
        corpus = cached_corpus(tokens_sha256, stored.tokenizer)
        if not corpus:
            continue
        if corpus.card.has_examples and not can_read_examples():
            continue  # the set holds chats, and the `chat` add-on that reads them is missing
        if model is None:
            model = build(stored, choose_device("auto"), network_class)
        recitation = measure_recitation(model, corpus, _tokens_to_check(model))
        verdicts[tokens_sha256] = Verdict()
        verdicts[tokens_sha256].add_recitation(recitation, _may_quote(stored))
    return verdicts


def _may_quote(model: StoredModel) -> bool:
    """Tell whether recited text may be shown. A run forbids that by turning its samples off."""
    settings = model.extras.get("settings", {}) if isinstance(model, Checkpoint) else {}
    return settings.get("sample", {}).get("max_new_tokens") != 0


def _tokens_to_check(model: LanguageModel) -> int:
    """Return how many tokens of one training set an export can afford to check."""
    forward_flops_per_token = 2 * count_parameters(model.network)
    affordable = CHECKING_FLOPS / forward_flops_per_token
    return int(min(max(FEWEST_TOKENS, affordable), MOST_TOKENS))


def cautions(model: StoredModel, lineage: Lineage) -> list[str]:
    """Return the warnings for an export: on memorized text, and on a score that looks too good.

    They quote no training text, so they may be published.
    """
    sentences = [*_cautions_on_reciting(model, lineage), *_cautions_on_score(model)]
    return [sentence for sentence in sentences if sentence]


def _cautions_on_reciting(model: StoredModel, lineage: Lineage) -> list[str]:
    """Warn that the model recites its training text, or that it may.

    There is no warning if it and all its bases were cleared, or if it was not trained by us at all.
    """
    # `recites` is True, False, or None if the model or a base was not checked. `recitation` is
    # the result of the model's own check in words, or "" without such a check.
    if lineage["recites"] is False:
        return []
    if lineage["recites"]:
        return [
            "This model or its base recites its training text. Do not share it if that is private.",
            lineage["recitation"],
        ]
    if lineage["recitation"]:  # the model itself was checked, so its base was not
        return [
            lineage["recitation"],
            "What its base was trained on is not checked, so it may give that away.",
        ]
    was_trained_here = isinstance(model, Checkpoint) or lineage["training_sets"]
    if was_trained_here:
        return ["Whether this model recites its training text could not be checked."]
    return []


def _cautions_on_score(model: StoredModel) -> list[str]:
    """Return the reasons why the run's score may look too good, such as a leak of held-out text."""
    verdict = Verdict.of(_record_of(model)) or Verdict()
    card = model.extras.get("data") if isinstance(model, Checkpoint) else None
    if card:  # the checkpoint knows the overlap of its data, even if the run has no verdict
        verdict.add_overlap(DataCard.from_dict(card))
    doubts = verdict.doubts()
    if "base" in verdict.left_out:  # the base's training text could not be searched
        unchecked = "Its base may have been trained on the held-out text, which would flatter it."
        return [unchecked, *doubts]
    return doubts
