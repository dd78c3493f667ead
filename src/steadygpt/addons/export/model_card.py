"""The README of an export. It is for publishing, so it has no secret and no local folder."""

import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from steadygpt.addons.export.origin import Origin, origin_of
from steadygpt.data.card import DataCard
from steadygpt.data.card_text import describe_card
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support.display import markdown, printable
from steadygpt.support.files import LOGS
from steadygpt.support.places import Place, scrubbed

_MAY_NAME_THE_HUB = ("init_from", "tokenizer")  # settings whose slash may be a hub name's
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")  # like openai-community/gpt2
_EXAMPLE_TOKENS = 50  # the most that the README's example generates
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
    """Write the model card: the README that the Hugging Face hub shows and indexes.

    `about` says what the model is, `usage` is a few lines of Python, and `result` has the sentences
    on the export's score. `library` is the one that loads the folder.
    """
    sections = [
        _header(origin_of(stored), library),
        f"# {markdown(title)}",
        about,
        _code_block(usage),
        "## Result",
        " ".join(result),
    ]
    if isinstance(stored, Checkpoint):  # trained here, rather than a converted pretrained model
        sections += _training_sections(stored)
    else:
        source = markdown(_published_model(stored.name))
        sections.append(f"Converted by steadygpt from {source}. Its licence applies.")
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8", "backslashreplace")


def _header(origin: Origin, library: str) -> str:
    """Return the YAML by which the hub lists a model. What is not known is left out."""
    header: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation"}
    # `origin` is the nearest ancestor on the hub. LoRA adapters ("peft") fit only the model that
    # they were trained on, so they name the ancestor only if it is that model (`is_direct`).
    may_name_base = origin.is_direct or library != "peft"
    if origin.hub_name and may_name_base:
        header["base_model"] = origin.hub_name
    header |= origin.licence
    header["tags"] = ["steadygpt"]
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---"


def pipeline_usage(stored: StoredModel, title: str, context_length: int, options: str = "") -> str:
    """Return the README's example: Python that generates some text with the exported folder.

    `options` is source text for further arguments of `pipeline`, and begins with a comma.
    """
    prompt = '"The"'
    if stored.tokenizer.conventions.chat_template:
        prompt = '[{"role": "user", "content": "Hello"}]'
    new_tokens = min(_EXAMPLE_TOKENS, context_length // 2)  # leave room for the prompt
    return (
        "from transformers import pipeline\n\n"
        f'write = pipeline("text-generation", {title!r}{options})\n'
        f"print(write({prompt}, max_new_tokens={new_tokens}))"
    )


def _training_sections(checkpoint: Checkpoint) -> list[str]:
    """Return the paragraphs on how the model was trained: for how long, on what, and how."""
    sections = [f"It was trained with steadygpt for {checkpoint.step:,} steps."]

    # `extras` is what steadygpt adds to a checkpoint. Its data card describes the training text.
    stored_card = checkpoint.extras["data"]
    if stored_card:
        card = DataCard.from_dict(stored_card)
        for source in card.sources:
            source.name = Place(source.name).published  # without folders or secrets
        sections += ["## Data", _code_block(describe_card(card))]

    settings = checkpoint.extras.get("settings")
    if settings:
        recipe = {key: settings.get(key) for key in ("seed_everything", "model", "data")}
        recipe["trainer"] = {key: settings["trainer"].get(key) for key in _RECIPE_FROM_TRAINER}
        # The README is public, so remove secrets (`scrubbed`) and local folder names.
        public = _without_folders(scrubbed(recipe), checkpoint.extras.get("working_dir", ""))
        sections += ["## Recipe", _code_block(yaml.safe_dump(public, sort_keys=False))]
    return sections


def _without_folders(value: Any, working_dir: str, setting: object = "") -> Any:
    """Return a setting's value with each path cut to its last name, and unset entries left out.

    The README is public, so "/home/me/data/a.txt" becomes "a.txt", in a dict's keys too. `setting`
    is the value's key: under `init_from` or `tokenizer`, a hub name like "owner/model" stays whole.
    `working_dir` is where the run began, and helps to tell such a name from a relative path.
    """
    if isinstance(value, dict):
        return {
            _without_folders(name, working_dir): _without_folders(item, working_dir, name)
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [_without_folders(item, working_dir, setting) for item in value]
    if not (value and isinstance(value, str)):
        return value
    if setting in _MAY_NAME_THE_HUB:
        return _published_model(value, working_dir)
    return Place(value).published  # a path's last name, or a URL without its secrets


def _published_model(name: str, working_dir: str = "") -> str:
    """Return a model's name for the README: a hub name whole, and a path without its folders.

    `owner/model` may be either. It counts as a path if `owner` is the usual folder of runs, or
    exists here or in `working_dir`, where the run began.
    """
    owner = name.partition("/")[0]
    is_path = (
        not _HUB_NAME.fullmatch(name)
        or name.endswith((".ckpt", ".json"))
        or owner == LOGS
        or Path(owner).exists()
        or Path(working_dir, owner).exists()
    )
    return Place(name).published if is_path else name


def _code_block(text: str) -> str:
    """Indent the text, so that Markdown shows it as it is."""
    return textwrap.indent(printable(text.rstrip()), "    ")
