"""Which of a folder's files are not text to train on: by git's rules, and by `data.exclude`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from steadygpt.errors import UserError

EXCLUDED = "matched by data.exclude"
IGNORED = "ignored by git"
LOCK_FILE = "a lock file"
_LOCK_FILES = re.compile(
    r".*\.(lock|lockb|lockfile|lock\.json|lock\.hcl)|(package|pnpm|conda)-lock\.(json|ya?ml)"
    r"|npm-shrinkwrap\.json|go(\.work)?\.sum|pylock(\..*)?\.toml|Package\.resolved"
)

Names = tuple[str, ...]  # that lead from a folder to a path in it


class _Pattern:
    """One line of a `.gitignore`."""

    def __init__(self, line: str) -> None:
        from pathspec import GitIgnoreSpec

        self.line = line
        self._is_for_folders = line.rstrip().endswith("/")
        text = line.rstrip().removesuffix("/") if self._is_for_folders else line
        (self._compiled,) = GitIgnoreSpec.from_lines([text or "#"]).patterns
        self.leaves_out = self._compiled.include  # None for a comment
        self._is_for_any_depth = "/" not in text
        self._is_for_all_below = text.rstrip().endswith(("/**", "**/*"))

    def matches(self, names: Names, is_folder: bool) -> bool:
        """Whether it names this very path. pathspec also matches all inside a matched folder."""
        if self._is_for_folders and not is_folder:
            return False
        path = names[-1] if self._is_for_any_depth else "/".join(names)
        if not self._compiled.match_file(path):
            return False
        parent = path.rpartition("/")[0]
        return self._is_for_all_below or not (parent and self._compiled.match_file(parent + "/"))


def _patterns_in(file: Path) -> list[_Pattern]:
    """As git does, pass over a file that cannot be read, and over a line that is no pattern."""
    patterns = []
    with suppress(OSError):
        for line in file.read_text("utf-8-sig", "surrogateescape").split("\n"):
            with suppress(ValueError, re.error):
                patterns.append(_Pattern(line))
    return [pattern for pattern in patterns if pattern.leaves_out is not None]


def _last_match(patterns: list[_Pattern], names: Names, is_folder: bool) -> _Pattern | None:
    return next((each for each in reversed(patterns) if each.matches(names, is_folder)), None)


def _local_excludes(checkout: Path) -> list[_Pattern]:
    """Read `.git/info/exclude`. In a linked work tree or a submodule, `.git` names its place."""
    git = checkout / ".git"
    with suppress(OSError, ValueError):
        if git.is_file():
            git = checkout / git.read_text("utf-8").removeprefix("gitdir:").strip()
            git /= (git / "commondir").read_text("utf-8").strip()
    return _patterns_in(git / "info" / "exclude")


class GitRules:
    """The ignore files of the folder `top` and of the folders in it."""

    def __init__(self, top: Path, reads_own: bool = True) -> None:
        self.top = top
        self._patterns: dict[Names, list[_Pattern]] = {} if reads_own else {(): []}

    def ignores(self, names: Names, is_folder: bool) -> bool:
        """Whether git ignores this path, if it does not ignore the folder that holds it."""
        for depth in reversed(range(len(names))):  # the nearest file decides
            if found := _last_match(self._of_folder(names[:depth]), names[depth:], is_folder):
                return bool(found.leaves_out)
        return False

    def _of_folder(self, names: Names) -> list[_Pattern]:
        if names not in self._patterns:
            folder = self.top.joinpath(*names)
            self._patterns[names] = _local_excludes(folder) + _patterns_in(folder / ".gitignore")
        return self._patterns[names]


def git_rules_for(folder: Path) -> Iterable[GitRules]:
    """Yield the rules that apply in a folder, and then fewer, for when those leave no file.

    A user who names an ignored folder means it, as when `data/` or `data/*` is ignored.
    """
    folder = folder.resolve()
    checkout = next((each for each in (folder, *folder.parents) if is_checkout(each)), None)
    if checkout and checkout != folder:
        rules = GitRules(checkout)
        names = folder.relative_to(checkout).parts
        if not any(rules.ignores(names[: depth + 1], True) for depth in range(len(names))):
            yield rules
    yield GitRules(folder)
    yield GitRules(folder, reads_own=False)


def is_checkout(folder: Path) -> bool:
    return (folder / ".git").exists()


class Skipping:
    """Why a path in the named folder is skipped. `data.exclude` has the last word."""

    def __init__(self, folder: Path, exclude: Sequence[str], git: GitRules | None) -> None:
        self._git = git
        self._from_top = folder.resolve().relative_to(git.top).parts if git else ()
        self.used_patterns: set[str] = set()
        try:
            self._excludes = [_Pattern(line) for line in exclude]
        except (ValueError, re.error) as error:
            raise UserError(
                f"data.exclude has a line that is no pattern ({error}). Write it as in .gitignore."
            ) from None

    @property
    def ignores_any_name(self) -> bool:
        """Whether git ignores all in the folder that it is not told to keep, as with `data/*`."""
        return bool(self._git and self._git.ignores((*self._from_top, "\ufffd"), False))

    def reason(self, names: Names, is_folder: bool) -> str | None:
        matching = [each for each in self._excludes if each.matches(names, is_folder)]
        self.used_patterns.update(each.line for each in matching)
        if matching:
            return EXCLUDED if matching[-1].leaves_out else None
        if self._git and self._git.ignores((*self._from_top, *names), is_folder):
            return IGNORED
        return LOCK_FILE if not is_folder and _LOCK_FILES.fullmatch(names[-1]) else None
