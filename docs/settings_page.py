"""Prints docs/settings.md from the parser of `fit`. `make docs` runs it, and a test checks it."""

import json
from itertools import groupby

from steadygpt.cli.parser import settings_parser
from steadygpt.runs.saved_settings import NOT_SAVED
from steadygpt.runs.settings import on_resume
from steadygpt.settings import RULES
from steadygpt.support.declaring import OnResume
from steadygpt.support.limits import ANY_OTHER, LIMITS

OPENING = """# Settings

`make docs` writes this page from the code. Each key can stand in a config, or follow `fit`,
`validate`, `test`, `prepare` or `review` as a flag. These are the defaults: a config sets its own.

`seed_everything` (123) seeds the weights, the order of the sequences and dropout. `trainer.*` is
Lightning's Trainer, with [these differences](training.md#steps-and-epochs). It takes one device
by default.

The third column says what another value does when a run is [resumed](resuming.md#changed-settings).
`Free` applies, and is the same experiment for `--auto_resume`, while `Applies` makes another one.
`Checked` is free if a step keeps its size. Any setting that changes the tokens is refused. Of
`trainer.*`, clipping, `limit_train_batches` and `overfit_batches` make another experiment."""
ON_RESUMING = {OnResume.FIXED: "Refused", OnResume.NOT_KEPT: "Free"}


def page():
    parser = settings_parser("fit")
    defaults = parser.get_defaults()
    settings = [
        action
        for action in parser._actions
        if "." in action.dest and action.dest in defaults
        if not action.dest.startswith(("trainer.", *NOT_SAVED))
    ]
    lines = [OPENING]
    for group, actions in groupby(settings, lambda action: action.dest.partition(".")[0]):
        lines += [
            "",
            f"## `{group}`",
            "",
            "| Key | Default | On resuming | Meaning |",
            "|---" * 4 + "|",
        ]
        for action in actions:
            default = json.dumps(defaults[action.dest]).strip('"') or '""'
            meaning = " ".join(action.help.split())
            name, rule = action.dest.partition(".")[2], on_resume(action.dest)
            resuming = ON_RESUMING.get(rule, rule.name.capitalize())
            lines.append(f"| `{name}` | `{default}` | {resuming} | {meaning} |")
    limits = LIMITS | {key: rule.limit for key, rule in RULES.items() if rule.limit}
    lines += ["", "## Limits", "", "| Setting or option | At most |", "|---|---|"]
    for most, keys in groupby(sorted(limits, key=limits.get), limits.get):
        lines.append(f"| {', '.join(f'`{key}`' for key in keys)} | {most:,} |")
    lines.append(f"| Any other whole number | {ANY_OTHER:,} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
