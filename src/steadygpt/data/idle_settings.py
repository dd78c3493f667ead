"""Notices for the settings that the user has stated, but that had no effect on this text."""

from steadygpt import seams
from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import SPLIT_COLUMN, TextSettings
from steadygpt.seams.examples import BringsExamples
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT, no_examples_for

_CLEANING = ("dedup", "min_chars", "max_symbol_share", "max_repeated_lines")
_FOR_TEXT = (*_CLEANING, "encoding", "split", "max_train_bytes")  # settings that tokens ignore


def idle_settings(settings: TextSettings, kinds: set[str], prefix: str = "data.") -> list[str]:
    """Return notices for the settings that no source has used.

    `kinds` are what the sources were read as, like `text`, `records`, `tokens` or `EXAMPLE_FORMAT`,
    which is chats. `prefix` is what the command's flags begin with.
    """
    notices = []
    has_records = "records" in kinds or EXAMPLE_FORMAT in kinds
    if settings.is_field_stated and not has_records:
        reason = f"no source has records (for a table, set {prefix}format to csv)"
        notices.append(f"No effect, since {reason}: {prefix}text_field.")

    if EXAMPLE_FORMAT not in kinds:  # without chats, each setting for chats gets a notice
        notices += [no_examples_for(prefix + name) for name in _settings_for_examples(settings)]

    # Cleaning and splitting do nothing to files of tokens. `TextSettings.<name>` is the default.
    changed = [name for name in _FOR_TEXT if getattr(settings, name) != getattr(TextSettings, name)]
    if changed and "tokens" in kinds:
        effect = "No effect on the tokens" if len(kinds) > 1 else "No effect"
        names = ", ".join(prefix + name for name in changed)
        notices.append(f"{effect}, since tokens are taken as they are: {names}.")
    return notices


def _settings_for_examples(settings: TextSettings) -> list[str]:
    """Name the stated settings that have no effect unless some rows are examples, like chats."""
    names = []
    for addon in seams.addons_with(BringsExamples):
        names += addon.settings_for_examples(settings)
    # Of the fields to ignore, only the column `split` has an effect on plain records too.
    if any(name.lower() != SPLIT_COLUMN for name in settings.ignore_fields or ()):
        names.append("ignore_fields")
    return sorted(names)


def idle_patterns(settings: TextSettings, sources: list[Source]) -> list[str]:
    """Return a notice for each pattern of `data.exclude` that has matched no file."""
    patterns = settings.exclude
    if isinstance(patterns, str):
        patterns = [patterns]
    return [
        f"No effect, since it matches nothing from the named folder on: data.exclude {pattern!r}."
        for pattern in patterns or ()
        if not any(pattern in source.used_patterns for source in sources)
    ]
