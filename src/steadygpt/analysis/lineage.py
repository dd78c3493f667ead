"""What a model and all its bases were trained on. Fine-tunes and exports hand it on."""

from collections.abc import Iterable
from typing import Any

from steadygpt.analysis.verdict import RECITES_FROM, Verdict
from steadygpt.data.passages import cached_corpus
from steadygpt.inference.loading import StoredModel, build, choose_device
from steadygpt.inference.recitation import measure_recitation
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import read_record

LINEAGE = "steadygpt_lineage.json"  # in an export
SAMPLING_SECONDS = 20  # at most, for each training set
_OF_RECITING = {
    True: "This model or its base recites its training text. Do not share it if that is private.",
    None: "Whether this model recites its training text could not be checked.",
}


def _record_of(model: StoredModel) -> dict[str, Any]:
    run = RunFolder.holding(model.path) if isinstance(model, Checkpoint) else None
    return read_record(run) if run else {}


def _recites(checkpoint: Checkpoint) -> bool | None:
    """A verdict clears only the checkpoint that it sampled."""
    verdict = Verdict.of(record := _record_of(checkpoint))
    if not verdict or verdict.recited_share is None:
        return None
    is_sampled = checkpoint.step == record["best_step" if verdict.sampled_is_best else "step"]
    return verdict.recites or (False if is_sampled else None)


def _any(findings: Iterable[bool | None]) -> bool | None:
    found = set(findings)
    return True in found or (None if None in found else False)


def lineage_of(model: StoredModel) -> dict[str, Any]:
    """The `tokens_sha256` of each training set, and whether any model recites, if that is known."""
    sets, findings = [], []
    if isinstance(model, Checkpoint):
        known = model.ours.get("request", {}).get("base", {})
        if card := model.ours.get("data"):
            sets, findings = [card["tokens_sha256"]], [_recites(model)]
    else:
        file = model.path / LINEAGE
        known = model.files.read_json(file if file.is_file() else None)
    return {
        "training_sets": list(dict.fromkeys([*sets, *known.get("training_sets", ())])),
        "recites": _any([*findings, known.get("recites", False)]),
    }


def checked_lineage(model: StoredModel, network: str | None) -> dict[str, Any]:
    """It samples these very weights, where no verdict tells whether they recite."""
    if (lineage := lineage_of(model))["recites"] is None:
        corpora = [cached_corpus(each, model.tokenizer) for each in lineage["training_sets"]]
        if any(corpora):
            built = build(model, choose_device("auto"), network)
            found = [each and measure_recitation(built, each, SAMPLING_SECONDS) for each in corpora]
            lineage["recites"] = _any(
                each.share >= RECITES_FROM if each else None for each in found
            )
    return lineage


def cautions(model: StoredModel, lineage: dict[str, Any]) -> list[str]:
    """For whoever gives the model away, and whoever gets it."""
    verdict = Verdict.of(_record_of(model)) or Verdict()
    unsearched = "Its base may have been trained on the held-out text, which would flatter it."
    told = _OF_RECITING.get(lineage["recites"]), unsearched * ("base" in verdict.left_out)
    return list(filter(None, [*told, verdict.doubt()]))
