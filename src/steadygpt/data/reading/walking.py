"""Listing the files of a folder or a glob as git would, in a fixed order."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from steadygpt.data.reading.by_products import is_our_output
from steadygpt.data.reading.ignoring import GitRules, Names, Skipping, git_rules_for, is_checkout
from steadygpt.data.reading.sources import (
    BROKEN_LINK,
    EXCLUDED,
    HIDDEN,
    HIDDEN_MAIL,
    IGNORED,
    OF_MAIL_SERVER,
    README_OR_LICENCE,
    Source,
    sort_key,
)
from steadygpt.errors import UserError
from steadygpt.support.display import first_and_more
from steadygpt.support.places import Place

# What a server keeps in a Maildir beside the mails, like dovecot-uidlist or subscriptions.
_MAIL_SERVERS_FILE = re.compile(r"dovecot[.-].*|courier\w+|subscriptions|maildir(folder|size)")


def collect_files(
    name: str,
    paths: list[Path],
    top: Path,
    exclude: Sequence[str],
    route_to_archive: Names | None = None,
) -> Source:
    """Make a source of the files in and below `paths`, which lie in the folder `top`.

    `route_to_archive` is None unless these are an unpacked archive's files. Then it is the
    archive's path inside the folder that the user named, or () if the user named the archive
    itself.
    """
    # A copy of remote storage or of an archive lies in the cache, where no checkout's rules apply.
    # The sets of git's ignore rules are tried in order, the strictest first. None is no rules.
    rule_sets: Iterable[GitRules | None]
    if route_to_archive is not None:
        rule_sets = [GitRules(top.resolve()), None]  # the archive's own ignore files, then none
    elif Place(name).is_storage:
        rule_sets = [None]
    else:
        rule_sets = git_rules_for(top)

    # A user who names a folder whose text git ignores wants that text, so the walk is repeated
    # with laxer rules. But a user who names a whole checkout wants only what git tracks.
    is_whole_checkout = (paths == [top] or "**" in name) and is_checkout(top)
    for git_rules in rule_sets:
        walk = _Walk(top, Skipping(top, exclude, git_rules, route_to_archive or ()))
        walk.visit(paths)
        if is_whole_checkout or not walk.has_lost_all_text_to_git():
            break

    # An archive inside a folder may be empty, since the folder may have other text.
    is_archive_in_folder = bool(route_to_archive)
    if not walk.files and not is_archive_in_folder:
        raise _no_files(name, walk.skipped)
    noted_reasons = (BROKEN_LINK, IGNORED, HIDDEN_MAIL)
    noted = {reason: sorted(walk.skipped[reason], key=sort_key) for reason in noted_reasons}
    return Source(
        name,
        tuple(sorted(walk.files, key=sort_key)),
        left_out={reason: len(skipped) for reason, skipped in walk.skipped.items() if skipped},
        is_collection=True,
        noted=noted,
        used_patterns=frozenset(walk.skipping.used_patterns),
    )


def _no_files(name: str, skipped: dict[str, set[Path]]) -> UserError:
    """Return the refusal of a source that has no file left, which says what was skipped.

    `skipped` has the paths by the reason for skipping them, and an empty set for any other reason.
    """
    if skipped[EXCLUDED]:
        return UserError(f"data.exclude leaves no file of {name}. Check its patterns.")
    if skipped[IGNORED]:
        ignored = first_and_more([str(path) for path in sorted(skipped[IGNORED], key=sort_key)])
        return UserError(
            f"{name} holds no files, other than ignored ones: git ignores {ignored}. "
            "To train on such a file or folder, name it itself in data.path."
        )
    if skipped[HIDDEN_MAIL]:
        folders = first_and_more([str(path) for path in sorted(skipped[HIDDEN_MAIL], key=sort_key)])
        return UserError(f"{name} has mail only in hidden folders: {folders}. Name one of those.")
    others = "broken links" if skipped[BROKEN_LINK] else "hidden ones, ignored ones and runs"
    return UserError(f"{name} holds no files, other than {others}. Check data.path.")


def _is_maildir(folder: Path) -> bool:
    """Tell whether a folder has the subfolder in which a Maildir keeps the mails that were seen."""
    return os.path.isdir(folder / "cur")  # unlike `Path.is_dir`, never raises a PermissionError


class _Walk:
    """One pass through paths in the folder `top`, with the files that it finds and skips."""

    def __init__(self, top: Path, skipping: Skipping) -> None:
        self.skipping = skipping
        self.files: set[Path] = set()
        self.skipped: dict[str, set[Path]] = defaultdict(set)  # by the reason
        self._top_depth = len(top.parts)
        self._entered: set[Path] = set()  # with links resolved, since they may form a circle
        self._may_enter: dict[Path, bool] = {}  # each folder is judged once

    def visit(self, paths: list[Path]) -> None:
        """Sort these paths and all below them into `files` and `skipped`, depth first."""
        pending = sorted(paths, key=sort_key, reverse=True)  # a stack, with the first on top
        while pending:
            path = pending.pop()
            if path.is_dir():
                pending += self._enter(path)
            elif self._may_look_into(path.parent) and self._admit(path, is_folder=False):
                if path.is_file():
                    self.files.add(path)
                elif not path.exists():
                    self.skipped[BROKEN_LINK].add(path)

    def _enter(self, folder: Path) -> list[Path]:
        """Return a folder's children in reverse order, to push on the stack of paths to visit.

        Hidden children and a mail server's own files go into `skipped` instead. A folder that is
        skipped, or was entered before, gives no children.
        """
        if not self._may_look_into(folder) or folder.resolve() in self._entered:
            return []
        self._entered.add(folder.resolve())
        children = []
        for child in sorted(folder.iterdir(), key=sort_key, reverse=True):
            if child.name.startswith("."):
                # A Maildir hides folders like .Sent, but also .Trash, so the user must choose.
                self.skipped[HIDDEN_MAIL if _is_maildir(child) else HIDDEN].add(child)
            elif _MAIL_SERVERS_FILE.fullmatch(child.name) and _is_maildir(folder):
                self.skipped[OF_MAIL_SERVER].add(child)
            else:
                children.append(child)
        return children

    def _may_look_into(self, folder: Path) -> bool:
        """Tell whether the walk may look into this folder.

        The folders between it and `top` are checked too, since a glob may reach into a skipped
        folder.
        """
        if len(folder.parts) <= self._top_depth:
            return True
        if folder not in self._may_enter:
            self._may_enter[folder] = (
                self._may_look_into(folder.parent)
                and not is_our_output(folder)
                and self._admit(folder, is_folder=True)
            )
        return self._may_enter[folder]

    def _admit(self, path: Path, is_folder: bool) -> bool:
        """Return True if no rule skips this path, and else note it under its reason."""
        reason = self.skipping.reason(path.parts[self._top_depth :], is_folder)
        if reason:
            self.skipped[reason].add(path)
        return not reason

    def has_lost_all_text_to_git(self) -> bool:
        """Tell whether git's rules have left nothing to train on, so that laxer ones are needed."""
        if not self.skipped[IGNORED]:
            return False
        if not self.files:
            return True
        # A data folder is often ignored but for its README: `data/*`, and then `!data/README.md`.
        # The user has not named that folder for its README or its licence.
        has_only_readme = all(README_OR_LICENCE.fullmatch(file.name) for file in self.files)
        return has_only_readme and self.skipping.git_ignores_every_name
