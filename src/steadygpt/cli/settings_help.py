"""The short `--help` of the commands that take a run's settings.

The parser's own help is too long to read, since it lists every torch class that a setting could
name. `--help all` prints that.
"""

import argparse
import textwrap

from steadygpt.seams.choosing import options_of_addons
from steadygpt.settings import GROUPS
from steadygpt.support.display import as_typed

COMMON = (
    "config",
    "data.path",
    *options_of_addons(),
    "name",
    "ckpt_path",
    "auto_resume",
    "model.init_from",
    "trainer.max_steps",
    "model.peak_lr",
    "data.batch_size",
    "data.context_length",
    "trainer.default_root_dir",
)
# Lightning's own texts are long, and some of these mean something else in a run of ours.
_RESTATED = {
    "config": "A YAML file of settings. It may be repeated, and later values win.",
    "print_config": "Print the settings, and end.",
    "seed_everything": "Seeds the weights, the order of the sequences and dropout.",
    "trainer.max_steps": "The length of the run in optimizer steps, or -1 to go by max_epochs.",
    "trainer.max_epochs": "The length of the run in passes over the text.",
    "trainer.max_time": "Stop this launch after DD:HH:MM:SS. The run can be resumed.",
    "trainer.default_root_dir": "The folder or URL in which lightning_logs lies.",
    "trainer.gradient_clip_val": "The largest gradient norm. Null does not clip.",
    "trainer.accumulate_grad_batches": "The micro-batches in a step, in each process.",
    "trainer.val_check_interval": "Validate after this many micro-batches, or share of an epoch.",
    "trainer.accelerator": "auto, cpu, cuda or mps.",
    "trainer.devices": "The number of processes on this machine, or auto.",
    "trainer.strategy": "auto, ddp, zero, fsdp2 or fsdp2_hybrid.",
    "trainer.precision": "Null takes the quickest that is safe on the device.",
    "trainer.deterministic": "Use only kernels that repeat their bits, as exact resuming needs.",
}
# A group's dataclass can ask that only `--help all` list it.
_IN_LONG_HELP_ONLY = tuple(
    f"{group}." for group, kind in GROUPS.items() if getattr(kind, "is_in_long_help_only", False)
)
_LINE_WIDTH = 100
_MEANING_COLUMN = 34


def short_help(parser: argparse.ArgumentParser) -> str:
    """Return the help of a command: its common settings, and then the others by group."""
    actions = {action.dest: action for action in parser._actions if _is_shown(action)}
    lines = [f"usage: {parser.prog} [--config FILE] [--GROUP.NAME VALUE ...]", ""]
    lines += [str(parser.description), str(parser.epilog).strip()]
    for title, keys in _sections(list(actions)).items():
        lines += ["", f"{title}:"]
        lines += [_entry(actions[key]) for key in keys]
    # The last line says what only `--help all` shows: the settings' types, and some whole groups.
    hidden_groups = [f"{prefix}*" for prefix in _IN_LONG_HELP_ONLY]
    left_out = ", ".join(["types", *hidden_groups])
    rest = f"For {left_out} and the rest of Lightning's trainer.*, run: {parser.prog} --help all"
    return "\n".join([*lines, "", rest])


def _sections(keys: list[str]) -> dict[str, list[str]]:
    """Sort the keys under the titles of the help's sections, in the order of printing."""
    sections = {"Common settings": [key for key in COMMON if key in keys]}
    # These come first, in this order. Any other group follows as it is met.
    sections |= {title: [] for title in ("Other options", "data", "model", "trainer")}
    for key in keys:
        if key not in COMMON:
            group = key.rpartition(".")[0]
            sections.setdefault(group or "Other options", []).append(key)
    return {title: section for title, section in sections.items() if section}


def _is_shown(action: argparse.Action) -> bool:
    """Tell whether the short help lists this argument."""
    if action.dest in _RESTATED:  # it has a help text of ours, as a few `trainer.*` settings do
        return True
    # Besides `--help`, a setting that takes a class has one, like `--model.optimizer.help`.
    is_help = action.dest == "help" or action.dest.endswith(".help")
    is_left_out = action.dest.startswith(("trainer", *_IN_LONG_HELP_ONLY))
    # jsonargparse adds a flag for each group, like `--model`, that reads the group from a file.
    is_whole_group = (action.help or "").startswith("Path to a configuration file")
    return not (is_help or is_left_out or is_whole_group)


def _entry(action: argparse.Action) -> str:
    """Return an argument's lines in the help: its flag, its meaning and its default."""
    own_help = " ".join((action.help or "").replace("`", "").split())
    meaning = _RESTATED.get(action.dest, own_help)
    takes_value = action.nargs != 0
    if takes_value and action.default not in (None, "", argparse.SUPPRESS):
        meaning += f" Default: {as_typed(action.default)}."
    flag = f"  --{action.dest}  ".ljust(_MEANING_COLUMN)
    if not meaning:
        return flag
    indent = " " * _MEANING_COLUMN
    return textwrap.fill(meaning, _LINE_WIDTH, initial_indent=flag, subsequent_indent=indent)
