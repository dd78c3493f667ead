"""A dataset of the hub as a source: which of its files a run reads, and fetching those.

A *part* or *set* is training, validation or test. A *split* is the dataset's own group of files.
A *shard* is one of the many files of a split.
"""

import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from steadygpt.addons.datasets.address import Address
from steadygpt.addons.datasets.hub import Snapshot
from steadygpt.addons.datasets.layout import UNNAMED, layout_of
from steadygpt.addons.datasets.roles import roles_of
from steadygpt.addons.datasets.shards import shards_for
from steadygpt.data.reading import download
from steadygpt.data.reading.ignoring import Skipping
from steadygpt.data.reading.sources import EXCLUDED, Source
from steadygpt.data.reading.unpacking import with_archives_as_folders
from steadygpt.data.settings import HELD_OUT, Part, TextSettings
from steadygpt.data.splitting.division import left_out_for
from steadygpt.errors import UserError
from steadygpt.seams.datasets import Dataset
from steadygpt.seams.files import has_archive_name
from steadygpt.support import display

NOT_NEEDED = "not fetched, since the others hold data.max_train_bytes"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FetchedFiles(Source):
    """The local copies of a dataset's files, which messages call by their URLs."""

    urls: Mapping[Path, str] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

    def label(self, file: Path) -> str:
        return self.urls.get(file) or super().label(file)

    def notices(self) -> list[str]:
        return [*self.remarks, *super().notices()]


class _Choice(NamedTuple):
    """The files of a dataset that may be read."""

    sets: dict[str, Part]  # by each file's path in the repository
    left_out: Counter[str]  # how many others there are, by the reason
    used_patterns: frozenset[str]  # of `data.exclude`


class HubDataset(Dataset):
    """`seams/datasets.py` says what each public method is for."""

    def __init__(self, url: str, revisions: Collection[str]) -> None:
        """Find the commit to read, and its splits.

        `revisions` are those that a resumed run has stored. With none for this URL, the newest
        commit is read.
        """
        self._url = url
        address = Address.of(url)
        self._address = address
        # A stored revision is like "OWNER/NAME@v2=COMMIT". Its commit is used only if this URL asks
        # for the same "OWNER/NAME@v2".
        self._asked_for = f"{address.repository}@{address.revision}"
        commits = dict(revision.rsplit("=", 1) for revision in revisions)
        if self._asked_for in commits:
            self._snapshot = Snapshot(address.repository, commits[self._asked_for])
        else:
            self._snapshot = Snapshot.newest(address.repository, address.revision)
        self._layout = layout_of(self._snapshot, address)

    @property
    def revision(self) -> str:
        """The name that a run stores to open this very commit again: OWNER/NAME@REVISION=COMMIT."""
        return f"{self._asked_for}={self._snapshot.commit}"

    def file_sizes(self, settings: TextSettings, part: Part | None) -> dict[str, int]:
        return {path: self._snapshot.sizes[path] for path in self._choose(settings, part).sets}

    def fetch(self, settings: TextSettings, part: Part | None) -> Source:
        """Download the validation and test files, and as many training files as will be read.

        `part` is "val" or "test" for a URL in `data.val_path` or `data.test_path`, and else None.
        """
        sets, left_out, used_patterns = self._choose(settings, part)
        unneeded = self._unneeded_shards(sets, settings)
        left_out[NOT_NEEDED] = len(unneeded)
        copies = self._download([path for path in sets if path not in unneeded])
        left_out_counts = {reason: count for reason, count in left_out.items() if count > 0}
        # `inside` is the URL's path within the dataset, and `copies` is keyed by such paths.
        names_one_file = self._address.inside in copies
        source = FetchedFiles(
            self._url,
            tuple(copies.values()),
            left_out=left_out_counts,
            is_collection=not names_one_file,
            used_patterns=used_patterns,
            declared_sets={copy: sets[path] for path, copy in copies.items()},
            revision=self.revision,
            urls={copy: self._snapshot.url_of(path) for path, copy in copies.items()},
            remarks=self._remarks(),
        )
        if any(map(has_archive_name, source.files)):
            return _with_archives_unpacked(source, _exclude_patterns(settings))
        return source

    def _choose(self, settings: TextSettings, part: Part | None) -> _Choice:
        """Assign each file to train, val or test, and count the files left out by the reason.

        `part` is "val" or "test" if the URL is in `data.val_path` or `data.test_path`, and None if
        it is in `data.path`.
        """
        splits = self._layout.splits
        roles = roles_of(list(splits), self._address, part)
        sets: dict[str, Part] = {}
        # The training splits come first, so a file that is in a held-out split too is held out.
        for split, role in roles.items():
            sets |= dict.fromkeys(splits[split], role)

        # Count the files of the splits that are not used.
        left_out: Counter[str] = Counter()
        for split in sorted(splits.keys() - roles.keys()):
            reason = "it names no split" if split == UNNAMED else f"of the split {split}"
            left_out[reason] = len(set(splits[split]) - sets.keys())

        # Drop the files that `data.exclude` matches. Also drop the dataset's own validation or test
        # files if the user gives that set in `data.val_path` or `data.test_path`.
        skipping = Skipping(Path(), _exclude_patterns(settings), git=None)
        # A URL that is itself the user's validation or test set keeps its files.
        sets_given_elsewhere = [] if part else settings.part_of_each_source
        for path, role in list(sets.items()):
            if role in sets_given_elsewhere:
                left_out[left_out_for(role)] += 1
                del sets[path]
            elif self._is_excluded(path, skipping):
                left_out[EXCLUDED] += 1
                del sets[path]
        required_part = part or "train"
        if required_part not in sets.values():
            raise UserError(
                f"{self._url} has no file left to read, since each is held out or is matched by "
                "data.exclude. Check its patterns, or name the files by their path in the dataset."
            )
        return _Choice(sets, left_out, frozenset(skipping.used_patterns))

    def _is_excluded(self, path: str, skipping: Skipping) -> bool:
        """Tell whether `data.exclude` matches a file, or any folder that the file lies in.

        The patterns are relative to the folder that the URL names.
        """
        names = PurePosixPath(path.removeprefix(f"{self._address.inside}/")).parts
        for depth in range(1, len(names) + 1):  # like a, a/b, and then a/b/c.txt
            if skipping.reason(names[:depth], is_folder=depth < len(names)):
                return True
        return False

    def _unneeded_shards(self, sets: dict[str, Part], settings: TextSettings) -> set[str]:
        """Return the training files that a sample of `data.max_train_bytes` can do without.

        `sets` maps each file's path to "train", "val" or "test".
        """
        training = [path for path, role in sets.items() if role == "train"]
        if not settings.max_train_bytes or len(training) < 2:
            return set()
        # A validation or test set with no files of its own is split off the training text, so fetch
        # that much more.
        given_parts = {*sets.values(), *settings.part_of_each_source}
        missing_parts = [part for part in HELD_OUT if part not in given_parts]
        held_out_share = sum(settings.fractions(missing_parts))
        wanted_bytes = settings.max_train_bytes / float(1 - held_out_share)
        file_format = settings.format_of(settings.paths.index(self._url))
        needed = shards_for(self._snapshot, training, wanted_bytes, settings, file_format)
        return set(training) - set(needed)

    def _download(self, paths: list[str]) -> dict[str, Path]:
        """Return the local copy of each file. Refuse if the download exceeds the size limit."""
        snapshot = self._snapshot
        missing = [path for path in paths if not snapshot.local_copy(path)]
        missing_bytes = sum(snapshot.sizes[path] for path in missing)
        amount = f"{display.counted(len(missing), 'file')} of {display.size(missing_bytes)} in all"
        if missing_bytes > download.MAX_BYTES:
            raise UserError(
                f"{self._url} has {amount}, over the limit of {display.size(download.MAX_BYTES)} "
                "for a download. Set data.max_train_bytes, so that only some of them are fetched, "
                "or fetch them first with hf download."
            )
        if missing:
            log.info("Fetching %s from %s", amount, self._url)
        return {path: snapshot.fetch(path) for path in paths}

    def _remarks(self) -> tuple[str, ...]:
        """Return notices that name the commit, and any ignored options in the dataset's README."""
        remarks = [f"{self._url}: read at the revision {self._snapshot.commit}."]
        options = ", ".join(self._layout.unused_options)
        if options:
            remarks.append(f"{self._url}: read by our own rules, and not by its card's {options}.")
        return tuple(remarks)


def _exclude_patterns(settings: TextSettings) -> list[str]:
    """Return `data.exclude` as a list, since it may be one pattern, several or None."""
    if isinstance(settings.exclude, str):
        return [settings.exclude]
    return settings.exclude or []


def _with_archives_unpacked(source: FetchedFiles, exclude: list[str]) -> Source:
    """Replace each archive by its members, and put them in the archive's set (train, val, test)."""
    common_folder = Path(os.path.commonpath([file.parent for file in source.files]))
    unpacked = with_archives_as_folders(replace(source, is_collection=True), common_folder, exclude)
    set_by_url = {source.label(file): part for file, part in (source.declared_sets or {}).items()}
    if set(set_by_url.values()) == {"train"}:
        # An archive may hold files like `test.txt`. With no sets declared, the files' names decide.
        return replace(unpacked, declared_sets=None)
    sets = {}
    for file in unpacked.files:
        # A member's label is like ARCHIVE_URL/a.txt. Any other file's label is its own URL.
        label = unpacked.label(file)
        sets[file] = next(
            part for url, part in set_by_url.items() if f"{label}/".startswith(f"{url}/")
        )
    return replace(unpacked, declared_sets=sets)
