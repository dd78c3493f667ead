"""What an add-on declares: its commands, its settings, its public names and what it needs."""

from collections.abc import Mapping
from typing import NamedTuple

from steadygpt.support.declaring import Unless


class Command(NamedTuple):
    """A subcommand. It is the function of the same name in `module`, imported when it is typed."""

    module: str  # for an add-on, a file in its folder, without `.py`
    summary: str  # its line in `steadygpt --help`
    parses_itself: bool = False  # otherwise the function's signature is its arguments
    uses_lightning: bool = False
    # For shell completion of a command that parses itself: the function in `module` that returns
    # {subcommand or "": parser}. With None, a run's settings are completed.
    parsers: str | None = None


class Addon:
    """The base class of each add-on's `ADDON`, which also inherits the seams that it uses.

    Every command imports each add-on's `__init__.py`, and so does `settings.py`. So at its top that
    file imports only from `seams` and `support`, and each method imports what it needs.
    """

    needs: tuple[str, ...] = ()
    """The add-ons that it cannot work without."""
    uses: tuple[str, ...] = ()
    """The add-ons that a part of it imports, after asking `has_addon` or `require_addon`."""
    commands: Mapping[str, Command] = {}
    """Its subcommands, by their names."""
    settings: Mapping[str, type] = {}
    """A frozen dataclass for each group. The fields of `model` and `data` join ours, and so do
    those of `reading`, which is the part of `data` that decides the tokens. Any other name is a new
    group, which a run finds in `Settings.addon_groups`."""
    overrules: Mapping[str, Unless] = {}
    """By dotted key, the case in which it leaves a setting of the base without effect."""
    hints: Mapping[str, str] = {}
    """A sentence that offers it where the base meets a trouble, like `diverged`."""
    public_names: Mapping[str, str] = {}
    """For `from steadygpt import NAME`: the file in its folder that defines each."""
