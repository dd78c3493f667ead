"""The published model that an export comes from, and that model's licence. Neither is guessed.

A base is the model that a run was tuned from. A card is a model's README.md, whose YAML header the
Hugging Face hub reads. A run stores its origin as a note when it begins, as its base may be gone.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from steadygpt.addons.export.tuned_from import base_name, base_paths
from steadygpt.addons.pretrained import hub
from steadygpt.addons.pretrained.hub_names import BARE_NAMES, is_hub_name
from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support.files import EXPORT_MANIFEST
from steadygpt.support.places import Place

NOTE = "origin"  # its key in the `request` of a fine-tune's checkpoint
HUB_URL = "https://huggingface.co"

_HEADER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)  # like "---\nlicense: mit\n---"
_LICENCE_NAME = re.compile(r"\w[\w .+()-]*")  # like "apache-2.0", and unlike a path or a URL
_FILE_NAME = re.compile(r"\w[\w.-]*")  # like "LICENSE.txt"

Licence = dict[str, Any]  # a card's `license`, and any `license_name` and `license_link`


class Origin(NamedTuple):
    """What is known of the model that another was tuned or converted from."""

    hub_name: str | None  # of the nearest model of the hub that it comes from
    licence: Licence  # empty if none is known
    is_direct: bool  # whether no run or export lies between that model and this one


_UNKNOWN = Origin(None, {}, is_direct=False)


def origin_of(model: StoredModel) -> Origin:
    """Return the hub model and the licence that an export of this model credits."""
    if not isinstance(model, Checkpoint):  # not trained here, so the model itself is the base
        return origin_as_base(model)
    note = model.extras.get("request", {}).get(NOTE)  # the origin, as stored when the run began
    origin = Origin(**note) if note else _origin_without_note(model)
    if origin.hub_name and not origin.licence:
        # The hub may have been unreachable when the run began, so ask for the licence again.
        return origin._replace(licence=_origin_from_hub(origin.hub_name).licence)
    return origin


def origin_as_base(base: StoredModel) -> Origin:
    """Return the hub model and the licence to credit in a model tuned or converted from `base`."""
    if isinstance(base, Checkpoint):  # a run of ours: inherit its origin, one step removed
        return origin_of(base)._replace(is_direct=False)
    if base.path.is_dir():
        return _origin_from_folder(base.path)
    return _origin_from_hub(base.name)


def _origin_without_note(checkpoint: Checkpoint) -> Origin:
    """Find the hub name and the licence of a run's base model, if the checkpoint stores neither.

    That is so if the run has no base, or began with an earlier release or without this add-on. They
    are then read from the base itself, if it is still in its folder or in the hub's cache.
    """
    name = base_name(checkpoint)
    if not name:
        return _UNKNOWN
    paths = base_paths(checkpoint)  # where the base is found on this machine
    if paths:
        return _origin_from_folder(paths[0])
    # Ask the hub only about a model that is in its cache. A deleted local folder like "work/secret"
    # looks like a hub name too, and its name must not be sent out.
    if is_hub_name(name) and hub.is_fetched(name, "config.json"):
        return _origin_from_hub(name)
    return _UNKNOWN


def _origin_from_hub(name: str) -> Origin:
    """Return a hub model's full name, and the licence in its README if that can be fetched."""
    hub_name = BARE_NAMES.get(name, name)  # "gpt2" gets its owner
    card = None
    with suppress(UserError):  # the hub is out of reach, or the model has no card
        card = hub.fetch(name, "README.md", remedy="", retries=False)
    header = _header_of(card) if card else {}
    return Origin(hub_name, _licence_in(header, hub_name), is_direct=True)


def _origin_from_folder(folder: Path) -> Origin:
    """Read the licence, and the hub model to credit, from the README of a local model's folder.

    Its `base_model` is used only if we exported the folder. In a downloaded model's README,
    `base_model` names that model's parent, which would get the credit in place of the model.
    """
    header = _header_of(folder / "README.md")
    stated_base = header.get("base_model")
    is_export = (folder / EXPORT_MANIFEST).exists()
    names_hub_model = is_export and isinstance(stated_base, str) and is_hub_name(stated_base)
    hub_name = stated_base if names_hub_model else None
    # This folder is not that hub model, so a licence file that it links to is not in that repo.
    return Origin(hub_name, _licence_in(header, hub_name=None), is_direct=False)


def _header_of(card: Path) -> dict[str, Any]:
    """Parse the YAML at the top of a model card. A missing or damaged one reads as empty."""
    try:
        match = _HEADER.match(card.read_text("utf-8-sig", "replace"))
        header = yaml.safe_load(match[1]) if match else None
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return header if isinstance(header, dict) else {}


def _licence_in(header: dict[str, Any], hub_name: str | None) -> Licence:
    """Take the licence out of a card's header. The result is empty if the header names none.

    The export's card repeats it in public, so a local path or a URL's secret must not pass.
    `hub_name` is the repository that the card came from. Without it, a link to a file is dropped.
    """
    licence = {}
    for key in ("license", "license_name"):
        if _names_licences(header.get(key)):
            licence[key] = header[key]
    if "license" not in licence:
        return {}

    link = str(header.get("license_link") or "")
    if Place(link).is_http:
        licence["license_link"] = Place(link).published  # the URL without its secrets
    elif hub_name and _FILE_NAME.fullmatch(link):  # that file is in the base's repository
        licence["license_link"] = f"{HUB_URL}/{hub_name}/blob/main/{link}"
    return licence


def _names_licences(value: object) -> bool:
    """Tell whether a header's value is the name of a licence, or a non-empty list of such names."""
    names = value if isinstance(value, list) and value else [value]
    return all(isinstance(name, str) and _LICENCE_NAME.fullmatch(name) for name in names)
