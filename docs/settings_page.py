"""Prints docs/settings.md from the parser of `fit`. `make docs` runs it, and a test checks it."""

import json
from itertools import groupby

from steadygpt.cli.parser import settings_parser
from steadygpt.runs.saved_settings import NOT_SAVED

OPENING = """# Settings

`make docs` writes this page from the code. Each key can stand in a config, or follow `fit`,
`validate`, `test`, `prepare` or `review` as a flag. These are the defaults: a config sets its own.

`seed_everything` (123) seeds the weights, the order of the sequences and dropout. `trainer.*` is
Lightning's Trainer, with [these differences](training.md#steps-and-epochs). It takes one device
by default."""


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
        lines += ["", f"## `{group}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for action in actions:
            default = json.dumps(defaults[action.dest]).strip('"') or '""'
            meaning = " ".join(action.help.split())
            lines.append(f"| `{action.dest.partition('.')[2]}` | `{default}` | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
