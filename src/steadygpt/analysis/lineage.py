"""What a model and all its bases were trained on. Fine-tunes and exports hand it on."""

from typing import Any

from steadygpt.analysis.verdict import Verdict
from steadygpt.inference.loading import StoredModel
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import read_record

LINEAGE = "steadygpt_lineage.json"  # in an export


def verdict_of(model: StoredModel) -> Verdict:
    """That of the run which holds it, or an empty one."""
    run = RunFolder.holding(model.path) if isinstance(model, Checkpoint) else None
    return (Verdict.of(read_record(run)) if run else None) or Verdict()


def lineage_of(model: StoredModel) -> dict[str, Any]:
    """The `tokens_sha256` of each training set, and whether any of the models recites."""
    if isinstance(model, Checkpoint):
        known, card = model.ours.get("request", {}).get("base", {}), model.ours.get("data")
    else:
        file = model.path / LINEAGE
        known, card = model.files.read_json(file if file.is_file() else None), None
    sets = [*([card["tokens_sha256"]] if card else []), *known.get("training_sets", ())]
    recites = known.get("recites") or verdict_of(model).recites
    return {"training_sets": list(dict.fromkeys(sets)), "recites": recites}


def cautions(model: StoredModel) -> list[str]:
    """For whoever gives the model away, and whoever gets it."""
    recites = (
        "This model or its base recites its training text. Do not share it if that is private."
    )
    return [*[recites] * lineage_of(model)["recites"], *filter(None, [verdict_of(model).doubt()])]
