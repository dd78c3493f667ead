"""A dataset of the hub as a source: which of its files a run reads, and fetching those.

A *part* or *set* is training, validation or test. A *split* is the dataset's own group of files.

A *shard* is one of the many files of a split. The *card* is the dataset's README. An argument
`part` is the set that the whole source is named for, as by `data.val_path`, or None for
`data.path`.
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
        self._address = address = Address.of(url)
        # A revision is like OWNER/NAME@v2=COMMIT, so it pins only a URL that asks for the same.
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
        """Fetch the held-out files, and as many of the training files as will be read."""
        sets, left_out, used_patterns = self._choose(settings, part)
        unneeded = self._unneeded_shards(sets, settings)
        left_out[NOT_NEEDED] = len(unneeded)
        copies = self._download([path for path in sets if path not in unneeded])
        source = FetchedFiles(
            self._url,
            tuple(copies.values()),
            left_out=dict(+left_out),  # without the reasons that no file has
            # It is a single file only if the URL names that very file.
            is_collection=self._address.inside not in copies,
            used_patterns=used_patterns,
            declared_sets={copy: sets[path] for path, copy in copies.items()},
            revision=self.revision,
            urls={copy: self._snapshot.url_of(path) for path, copy in copies.items()},
            remarks=self._remarks(),
        )
        has_archives = any(map(has_archive_name, source.files))
        return (
            _with_archives_unpacked(source, _exclude_patterns(settings)) if has_archives else source
        )

    def _choose(self, settings: TextSettings, part: Part | None) -> _Choice:
        """Decide which files may be read, and give each its set. Count the others by the reason."""
        splits = self._layout.splits
        roles = roles_of(list(splits), self._address, part)
        sets: dict[str, Part] = {}
        for split, role in roles.items():  # training comes first, so a shared file is held out
            sets |= dict.fromkeys(splits[split], role)

        # Count the files of the splits that are not used.
        left_out: Counter[str] = Counter()
        for split in sorted(splits.keys() - roles.keys()):
            reason = "it names no split" if split == UNNAMED else f"of the split {split}"
            left_out[reason] = len(set(splits[split]) - sets.keys())
        skipping = Skipping(Path(), _exclude_patterns(settings), git=None)
        # In data.path, a held-out split gives way to data.val_path or data.test_path.
        stated_parts = [] if part else settings.part_of_each_source
        for path, role in list(sets.items()):
            if role in stated_parts:
                left_out[left_out_for(role)] += 1
                del sets[path]
            elif self._is_excluded(path, skipping):
                left_out[EXCLUDED] += 1
                del sets[path]
        if (part or "train") not in sets.values():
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
        depths = range(1, len(names) + 1)
        return any(skipping.reason(names[:depth], is_folder=depth < len(names)) for depth in depths)

    def _unneeded_shards(self, sets: dict[str, Part], settings: TextSettings) -> set[str]:
        """Return the training files that a sample of `data.max_train_bytes` can do without."""
        training = [path for path, role in sets.items() if role == "train"]
        if not settings.max_train_bytes or len(training) < 2:
            return set()
        # A held-out set that no file gives is split off the training files, so more is needed.
        given = {*sets.values(), *settings.part_of_each_source}
        split_off = settings.fractions([part for part in HELD_OUT if part not in given])
        wanted_bytes = settings.max_train_bytes / float(1 - sum(split_off))
        kind = settings.format_of(settings.paths.index(self._url))
        return set(training) - set(
            shards_for(self._snapshot, training, wanted_bytes, settings, kind)
        )

    def _download(self, paths: list[str]) -> dict[str, Path]:
        """Return the local copy of each file. Refuse to fetch more than a download may be."""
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
        """Return notices that name the commit, and any options of the card that are ignored."""
        remarks = [f"{self._url}: read at the revision {self._snapshot.commit}."]
        options = ", ".join(self._layout.unused_options)
        if options:
            remarks.append(f"{self._url}: read by our own rules, and not by its card's {options}.")
        return tuple(remarks)


def _exclude_patterns(settings: TextSettings) -> list[str]:
    return [settings.exclude] if isinstance(settings.exclude, str) else settings.exclude or []


def _with_archives_unpacked(source: FetchedFiles, exclude: list[str]) -> Source:
    """Replace each archive among the files by its members, which get the archive's set."""
    top = Path(os.path.commonpath([file.parent for file in source.files]))
    unpacked = with_archives_as_folders(replace(source, is_collection=True), top, exclude)
    set_by_url = {source.label(file): part for file, part in (source.declared_sets or {}).items()}
    if set(set_by_url.values()) == {"train"}:
        # The held-out sets may lie inside, so the members' names decide, as in a folder.
        return replace(unpacked, declared_sets=None)
    sets = {}
    for file in unpacked.files:
        label = unpacked.label(file)  # that of a member is its archive's URL, and then its path
        sets[file] = next(
            part for url, part in set_by_url.items() if f"{label}/".startswith(f"{url}/")
        )
    return replace(unpacked, declared_sets=sets)
