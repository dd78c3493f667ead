"""What a model and all its bases were trained on. Fine-tunes and exports hand it on.

A lineage is published with an export, so it holds no text:
    training_sets: the `tokens_sha256` of each training set that is known
    has_unknown_text: whether it was also trained on other text, as a downloaded model was
    recites: whether it or a base recited anything. None unless all of them were checked
    recitation: what the check of these very weights found, in words
"""

import logging
from collections.abc import Iterable
from typing import Any

from steadygpt.addons.verdict.recitation import FEWEST_TOKENS, MOST_TOKENS, measure_recitation
from steadygpt.addons.verdict.verdict import Verdict
from steadygpt.data.cached_corpus import cached_corpus
from steadygpt.data.card import DataCard
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.loading import StoredModel, build
from steadygpt.model.size import count_parameters
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import read_record
from steadygpt.support import display
from steadygpt.support.devices import choose_device

LINEAGE = "steadygpt_lineage.json"  # in an export
CHECKING_FLOPS = 2e12  # for each training set of an export: about ten seconds on a laptop
_FROM_SCRATCH = {"training_sets": [], "has_unknown_text": False, "recites": False}

log = logging.getLogger(__name__)


def lineage_of(model: StoredModel) -> dict[str, Any]:
    """Return the lineage from what is stored, without running the model."""
    return _joined(model, _verdict_on(model))


def checked_lineage(model: StoredModel, network: str | None) -> dict[str, Any]:
    """Return the lineage, after checking the weights on each cached set that no verdict settles.

    What the model recites is quoted on the terminal alone.
    """
    verdict = _verdict_on(model)
    own_set = _own_set(model)
    base = known_of(_stored_base(model))
    is_settled = verdict.recites or verdict.checked_whole_text
    unsettled = [own_set] if own_set and not is_settled else []
    if base["recites"] is None:
        unsettled += [each for each in base["training_sets"] if each != own_set]

    findings = {own_set: verdict}
    built = None
    for digest in unsettled:
        if corpus := cached_corpus(digest, model.tokenizer):
            built = built or build(model, choose_device("auto"), network)
            findings[digest] = Verdict()
            found = measure_recitation(built, corpus, _tokens_to_check(built))
            findings[digest].add_recitation(found, _may_quote(model))
    for finding in findings.values():
        if quotations := finding.quotations():
            log.warning("\n".join(["The model recites.", *map(display.printable, quotations)]))

    lineage = _joined(model, findings[own_set])
    if any(finding.recites for finding in findings.values()):
        lineage["recites"] = True
    return lineage


def cautions(model: StoredModel, lineage: dict[str, Any]) -> list[str]:
    """Return what the model's giver and its receiver should know. This quotes no text."""
    told = []
    if lineage["recites"]:
        told.append(
            "This model or its base recites its training text. Do not share it if that is private."
        )
    if lineage["recites"] is not False:
        told.append(lineage["recitation"])
    if lineage["recites"] is None and lineage["recitation"]:
        told.append("What its base was trained on is not checked, so it may give that away.")
    elif lineage["recites"] is None and (isinstance(model, Checkpoint) or lineage["training_sets"]):
        told.append("Whether this model recites its training text could not be checked.")

    verdict = Verdict.of(_record_of(model)) or Verdict()
    if isinstance(model, Checkpoint) and (card := model.ours.get("data")):
        verdict.add_overlap(DataCard.from_dict(card))
    if "base" in verdict.left_out:
        told.append("Its base may have been trained on the held-out text, which would flatter it.")
    return [line for line in (*told, *verdict.doubts()) if line]


def known_of(stored: dict[str, Any]) -> dict[str, Any]:
    """Return what a stored lineage shows. An empty one is that of a downloaded model."""
    if "has_unknown_text" in stored:
        return stored
    # An earlier release wrote false for a model that it had only sampled, or never seen trained.
    return {
        "training_sets": stored.get("training_sets", []),
        "has_unknown_text": True,
        "recites": stored.get("recites") or None,
    }


def _joined(model: StoredModel, verdict: Verdict) -> dict[str, Any]:
    """Add the model's own training to the lineage that it started from."""
    base = known_of(_stored_base(model))
    if not isinstance(model, Checkpoint):
        return {"recitation": ""} | base
    own_set = _own_set(model)
    sets = [own_set, *base["training_sets"]] if own_set else base["training_sets"]
    return {
        "training_sets": list(dict.fromkeys(sets)),
        "has_unknown_text": base["has_unknown_text"] or not own_set,
        "recites": _any([verdict.recites, base["recites"]]),
        "recitation": verdict.recitation(),
    }


def _any(findings: Iterable[bool | None]) -> bool | None:
    """True if any is, and False only if all are."""
    found = set(findings)
    if True in found:
        return True
    return None if None in found else False


def _own_set(model: StoredModel) -> str | None:
    card = model.ours.get("data") if isinstance(model, Checkpoint) else None
    return card["tokens_sha256"] if card else None


def _stored_base(model: StoredModel) -> dict[str, Any]:
    """Return the lineage that a run began with, or that an exported folder holds."""
    if not isinstance(model, Checkpoint):
        file = model.path / LINEAGE
        return model.files.read_json(file if file.is_file() else None)
    if base := model.ours.get("request", {}).get("base"):
        return base
    settings = model.ours.get("settings", {}).get("model") or model.contents.get("hyper_parameters")
    return {} if settings and settings.get("init_from") else _FROM_SCRATCH


def _record_of(model: StoredModel) -> dict[str, Any]:
    run = RunFolder.holding(model.path) if isinstance(model, Checkpoint) else None
    return read_record(run) if run else {}


def _verdict_on(model: StoredModel) -> Verdict:
    """Return the run's verdict if it checked these very weights, and otherwise an empty one."""
    record = _record_of(model)
    verdict = Verdict.of(record)
    if not (verdict and isinstance(model, Checkpoint)):
        return Verdict()
    if model.step != record["best_step" if verdict.checked_best else "step"]:
        return Verdict()
    verdict.checked_best = True  # so that its words speak of this model
    return verdict


def _may_quote(model: StoredModel) -> bool:
    settings = model.ours.get("settings", {}) if isinstance(model, Checkpoint) else {}
    return settings.get("sample", {}).get("max_new_tokens") != 0


def _tokens_to_check(model: LanguageModel) -> int:
    affordable = CHECKING_FLOPS / (2 * count_parameters(model.network))
    return int(min(max(FEWEST_TOKENS, affordable), MOST_TOKENS))
