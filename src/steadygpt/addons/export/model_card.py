"""The README of an export. It is for publishing, so it has no secret and no local folder."""

import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from steadygpt.data.card import DataCard
from steadygpt.inference.loading import StoredModel
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support.display import markdown, printable
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place, scrubbed

_MAY_NAME_THE_HUB = ("init_from", "tokenizer")
_RECIPE_FROM_TRAINER = (
    "max_steps",
    "max_epochs",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "precision",
)


def write_card(
    folder: Path,
    stored: StoredModel,
    title: str,
    *,
    about: str,
    usage: str,
    result: list[str],
    library: str = "transformers",
) -> None:
    """Writes the README. `usage` is a few lines of Python, and `result` has the export's score."""
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: text-generation\ntags: [steadygpt]\n---",
        f"# {markdown(title)}",
        about,
        _block(usage),
        "## Result",
        " ".join(result),
    ]
    if isinstance(stored, Checkpoint):
        sections += _training_sections(stored)
    else:
        source = markdown(published_model(stored.name))
        sections.append(f"Converted by steadygpt from {source}. Its licence applies.")
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8", "backslashreplace")


def pipeline_usage(stored: StoredModel, title: str, context_length: int, options: str = "") -> str:
    """Returns the Python that writes some text with the exported folder."""
    prompt = '"The"'
    if stored.tokenizer.conventions.chat_template:
        prompt = '[{"role": "user", "content": "Hello"}]'
    return (
        "from transformers import pipeline\n\n"
        f'write = pipeline("text-generation", {title!r}{options})\n'
        f"print(write({prompt}, max_new_tokens={min(50, context_length // 2)}))"
    )


def _training_sections(checkpoint: Checkpoint) -> list[str]:
    sections = [f"It was trained with steadygpt for {checkpoint.step:,} steps."]
    if described := checkpoint.ours["data"]:
        card = DataCard.from_dict(described)
        for source in card.sources:
            source.name = Place(source.name).published
        sections += ["## Data", _block(card.describe())]
    if settings := checkpoint.ours.get("settings"):
        recipe = {key: settings.get(key) for key in ("seed_everything", "model", "data")}
        recipe["trainer"] = {key: settings["trainer"].get(key) for key in _RECIPE_FROM_TRAINER}
        public = _public(scrubbed(recipe), "", checkpoint.ours.get("working_dir", ""))
        sections += ["## Recipe", _block(yaml.safe_dump(public, sort_keys=False))]
    return sections


def _public(value: Any, key: object, working_dir: str) -> Any:
    """Any text may be a path. Unset settings are left out."""
    if isinstance(value, dict):
        return {
            _public(name, "", working_dir): _public(item, name, working_dir)
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [_public(item, key, working_dir) for item in value]
    if not (value and isinstance(value, str)):
        return value
    if key in _MAY_NAME_THE_HUB:
        return published_model(value, working_dir)
    return Place(value).published


def published_model(name: str, working_dir: str = "") -> str:
    """`owner/model` is a hub name, unless there is a folder `owner` here or where the run began."""
    owner = name.partition("/")[0]
    is_local = (
        not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
        or name.endswith((".ckpt", ".json"))
        or owner == LOGS
        or any(Path(folder, owner).exists() for folder in ("", working_dir))
    )
    return Place(name).published if is_local else name


def _block(text: str) -> str:
    return textwrap.indent(printable(text.rstrip()), "    ")
