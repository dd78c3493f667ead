"""Reading a stored run's text as that run read it: by its release's rules, and from its files."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from steadygpt import seams
from steadygpt.data.corpus import Corpus
from steadygpt.data.reader import Reader
from steadygpt.data.settings import TextSettings
from steadygpt.errors import UserError
from steadygpt.runs.extras import Extras
from steadygpt.seams.readers import HasEarlierReaders


def corpus_as_stored(
    stored: Extras, settings: TextSettings, prepare: Callable[[Reader], Corpus]
) -> Corpus:
    """Prepare the text with each reader that the run may have had, until one gives its tokens.

    If none does, the text has changed. The last reader's corpus, or its error, then shows how.
    """
    stored_hash = (stored.get("data") or {}).get("tokens_sha256")
    *likelier_readers, last_reader = _readers_of(stored, settings)
    for reader in likelier_readers:
        with suppress(UserError):
            corpus = prepare(reader)
            if corpus.card.tokens_sha256 == stored_hash:
                return corpus
    return prepare(last_reader)


def had_shuffled_windows(stored: Extras) -> bool:
    """Tell whether the run's dataset shuffled its windows itself, as today's does not."""
    return bool(stored.get("reader")) and _earlier_rules().had_shuffled_windows(stored)


def _readers_of(stored: Extras, settings: TextSettings) -> list[Reader]:
    """Return the readers to try, the likeliest first."""
    readers = [Reader()]
    # An old run that is scored with settings which its release lacked is read by today's rules.
    has_newer_settings = settings.test_paths or settings.exclude
    if stored.get("reader") and not has_newer_settings:
        readers = _earlier_rules().earlier_readers(stored)
    # A folder may have gained files since, like the run's own log. So first try only those it had.
    listed = stored.get("listed_files")
    if listed:
        return [replace(reader, listed=listed) for reader in readers] + readers
    return readers


def _earlier_rules() -> HasEarlierReaders:
    """Return the add-on that has the earlier releases' readers, or refuse the run."""
    for addon in seams.addons_with(HasEarlierReaders):
        return addon
    raise seams.refusal("legacy", "This run, which an earlier release began,")
