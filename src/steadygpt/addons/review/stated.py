"""The part of a plan that a config states under `plan:`: a few facts, and the user's reasons."""

import re

from steadygpt.addons.review.checks import CHECKS
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.plan_file import read_value
from steadygpt.data.cache import file_sha256
from steadygpt.support.files import ROOT, locate
from steadygpt.training.run import Run

_LARGEST_SHIPPED_TEXT_BYTES = 10**7  # a larger file is no copy of one, so it is not hashed
# Like "  path: data/story.txt"
_PATH_LINE = re.compile(r"^ +path: (\S+)", re.MULTILINE)


def stated_plan(run: Run) -> Plan:
    """Read the run's `plan.*` settings: facts like `gpu`, and reasons for waiving review checks.

    A reason copied from a config in `configs/` is dropped unless the run uses that config's text.
    """
    plan = Plan()
    shipped_yamls = [file.read_text("utf-8") for file in (ROOT / "configs").glob("*.yaml")]
    for key, value in run.settings["plan"].items():
        if value is None:
            continue
        is_fact = key not in CHECKS  # a key that names a check holds the reason to waive it
        if is_fact:
            setattr(plan, key, read_value(key, value, "plan."))
        elif _reason_applies(key, value, shipped_yamls, run.data.text.reading.paths):
            plan.reasons[key] = value
    return plan


def _reason_applies(
    check: str, reason: str, shipped_yamls: list[str], text_paths: tuple[str, ...]
) -> bool:
    """Tell whether a config's reason for waiving a review check applies to this run's text.

    A reason that the user wrote always holds. A reason from a shipped config holds only for that
    config's text, so that a copy of the config does not silence a check on other text.
    `shipped_yamls` are the contents of those files.
    """
    yamls_with_reason = [
        yaml_text for yaml_text in shipped_yamls if f"{check}: {reason}\n" in yaml_text
    ]
    if not yamls_with_reason:
        return True
    return any(_trains_on_text_of(yaml_text, text_paths) for yaml_text in yamls_with_reason)


def _trains_on_text_of(yaml_text: str, text_paths: tuple[str, ...]) -> bool:
    """Tell whether a run trains on the text that a shipped config names, or on a copy of it.

    `yaml_text` is the content of that config, and `text_paths` is the run's `data.path`. A copy
    under another name is recognized by its SHA-256.
    """
    path_line = _PATH_LINE.search(yaml_text)
    if len(text_paths) > 1 or not path_line:  # a mix of several texts is never the config's text
        return False
    shipped_path = path_line[1]
    if text_paths[0] == shipped_path:
        return True

    file = locate(text_paths[0])
    if not file.is_file() or file.stat().st_size > _LARGEST_SHIPPED_TEXT_BYTES:
        return False
    sha256 = file_sha256(file)
    if shipped_path.endswith(sha256):  # a URL that is pinned by `#sha256=...`
        return True
    shipped_file = ROOT / shipped_path
    return shipped_file.is_file() and file_sha256(shipped_file) == sha256
