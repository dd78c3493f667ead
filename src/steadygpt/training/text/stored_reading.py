"""Reading a stored run's text as that run read it: by its release's rules, and from its files."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError

from steadygpt import seams
from steadygpt.data.card import DataCard
from steadygpt.data.corpus import Corpus
from steadygpt.data.library_versions import libraries_of
from steadygpt.data.reader import Reader
from steadygpt.data.reading.opening import installed_versions
from steadygpt.data.settings import TextSettings
from steadygpt.errors import UserError
from steadygpt.runs.extras import Extras
from steadygpt.seams.readers import HasEarlierReaders


def corpus_as_stored(
    stored: Extras, settings: TextSettings, prepare: Callable[[Reader], Corpus]
) -> Corpus:
    """Prepare a resumed run's text so that it has the same tokens as before.

    `stored` is our entry in the run's checkpoint. A `Reader` is one set of rules for turning files
    into tokens. Each that the run may have used is tried, until the tokens' hash matches. If none
    does, the text has changed, and the last reader's corpus or error shows how.
    """
    stored_hash = (stored.get("data") or {}).get("tokens_sha256")
    *likelier_readers, last_reader = _readers_of(stored, settings)
    for reader in likelier_readers:
        with suppress(UserError):  # `prepare` may refuse the text with one reader and not the next
            corpus = prepare(reader)
            if corpus.card.tokens_sha256 == stored_hash:
                return corpus
    return prepare(last_reader)


def had_shuffled_windows(stored: Extras) -> bool:
    """Tell whether an earlier release shuffled this run's windows in the dataset itself.

    Today only the sampler shuffles. A resumed run must keep the order that it began with. The
    checkpoint's entry `stored` has a `reader` only if an earlier release began the run.
    """
    return bool(stored.get("reader")) and _earlier_rules().had_shuffled_windows(stored)


def _readers_of(stored: Extras, settings: TextSettings) -> list[Reader]:
    """List the rules for reading files that may reproduce a run's tokens, the likeliest first."""
    readers = [Reader()]  # today's rules
    # An earlier release's run has a `reader`. Use its rules, unless it lacked a setting now in use.
    has_newer_settings = settings.test_paths or settings.exclude
    if stored.get("reader") and not has_newer_settings:
        readers = _earlier_rules().earlier_readers(stored)
    # If a library like the PDF reader was upgraded, first try the old version's cached output.
    earlier_libraries = _replaced_libraries(stored)
    if earlier_libraries:
        readers.insert(0, Reader(earlier_libraries=earlier_libraries))
    # Pin each dataset from the hub to the revision that the run read.
    sources = (stored.get("data") or {}).get("sources", [])
    revisions = tuple(source["revision"] for source in sources if source.get("revision"))
    readers = [replace(reader, revisions=revisions) for reader in readers]
    # A folder may have gained files, like the run's own log. First try the files listed back then.
    file_ids = stored.get("listed_files")
    if file_ids:
        return [replace(reader, file_ids=file_ids) for reader in readers] + readers
    return readers


def _replaced_libraries(stored: Extras) -> dict[str, str]:
    """Find the file-reading libraries, like the one for PDFs, whose version differs from the run's.

    The result maps each library's name to the version that the run had.
    """
    stored_card = stored.get("data")
    versions = libraries_of(DataCard.from_dict(stored_card)) if stored_card else {}
    replaced = {}
    for name, version in versions.items():
        with suppress(PackageNotFoundError):  # skip a library that is no longer installed
            if installed_versions([name]) != {name: version}:
                replaced[name] = version
    return replaced


def _earlier_rules() -> HasEarlierReaders:
    """Return the add-on that has the earlier releases' readers, or refuse the run."""
    addon = next(iter(seams.addons_with(HasEarlierReaders)), None)
    if addon is None:
        raise seams.refusal("legacy", "This run, which an earlier release began,")
    return addon
