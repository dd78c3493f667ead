"""What those who give or get an export should know: above all, whether it memorized its text."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadygpt import seams
from steadygpt.addons.export.hf_export import write_json
from steadygpt.seams.stored_model import StoredModel

_NOT_CHECKED = (
    "Whether this model recites its training text, or was trained on its held-out text, was not "
    "checked, since that needs steadygpt's add-on verdict."
)


@dataclass(frozen=True)
class Cautions:
    """What the check of a model has found. None of it quotes the training text."""

    sentences: list[str]  # for the terminal and the README
    json_files: dict[str, dict[str, Any]] = field(default_factory=dict)  # by their names

    def add_to(self, folder: Path) -> None:
        """Write the files into an exported folder, and the sentences at the end of its README."""
        for name, content in self.json_files.items():
            write_json(folder / name, content)
        if not self.sentences:
            return
        with (folder / "README.md").open("a", encoding="utf-8") as readme:
            readme.write("\n## Cautions\n")
            for sentence in self.sentences:
                readme.write(f"\n{sentence}\n")


def check_model(stored: StoredModel, network: str | None) -> Cautions:
    """Check whether the model has memorized its training text, and return warnings for the user.

    The check needs the add-on verdict. Without that add-on, the caution says that no check was
    made. `network` is the class from `--network`.
    """
    if not seams.has_addon("verdict"):
        return Cautions([_NOT_CHECKED])
    from steadygpt.addons.verdict.lineage import LINEAGE, cautions, checked_lineage

    # The lineage lists the model's training sets. It is exported as a file, so that a later
    # fine-tune of the export can be checked for memorizing those sets too.
    lineage = checked_lineage(stored, network)
    json_files = {LINEAGE: lineage} if lineage["training_sets"] else {}
    return Cautions(cautions(stored, lineage), json_files)
