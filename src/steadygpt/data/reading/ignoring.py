"""Which of a folder's files are not text to train on: by git's rules, and by `data.exclude`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from steadygpt.data.reading.sources import EXCLUDED, IGNORED, LOCK_FILE
from steadygpt.errors import UserError

# What package managers write, like uv.lock, package-lock.json and go.sum.
_LOCK_FILES = re.compile(
    r".*\.(lock|lockb|lockfile|lock\.json|lock\.hcl)|(package|pnpm|conda)-lock\.(json|ya?ml)"
    r"|npm-shrinkwrap\.json|go(\.work)?\.sum|pylock(\..*)?\.toml|Package\.resolved"
)

Names = tuple[str, ...]  # a path from some folder, like ("notes", "a.txt")


class _Pattern:
    """One line of a `.gitignore`."""

    def __init__(self, line: str) -> None:
        from pathspec import GitIgnoreSpec

        self.line = line
        # A closing slash means "folders only". `matches` checks that, so remove the slash.
        self._is_for_folders = line.rstrip().endswith("/")
        text = line.rstrip().removesuffix("/") if self._is_for_folders else line
        # pathspec gives no pattern for an empty line, so that is passed as a comment.
        (self._compiled,) = GitIgnoreSpec.from_lines([text or "#"]).patterns
        self.leaves_out = self._compiled.include  # False after a "!", and None for a comment
        self._is_for_any_depth = "/" not in text
        self._is_for_all_below = text.rstrip().endswith(("/**", "**/*"))

    def matches(self, names: Names, is_folder: bool) -> bool:
        """Tell whether the pattern matches this path itself, and not only a folder above it.

        `names` is the path from the ignore file's folder, like ("notes", "a.txt").
        """
        if self._is_for_folders and not is_folder:
            return False
        path = names[-1] if self._is_for_any_depth else "/".join(names)
        if not self._compiled.match_file(path):
            return False
        if self._is_for_all_below:  # like `data/**`
            return True
        # pathspec also matches all that lies inside a matched folder, which does not count here.
        parent = path.rpartition("/")[0]
        matches_parent = parent and self._compiled.match_file(parent + "/")
        return not matches_parent


def _patterns_in(file: Path) -> list[_Pattern]:
    """Read an ignore file. As git does, skip one that is unreadable, and a line that is wrong."""
    patterns = []
    with suppress(OSError):  # most folders have no such file
        for line in file.read_text("utf-8-sig", "surrogateescape").split("\n"):
            with suppress(ValueError, re.error):  # the line is no valid pattern
                patterns.append(_Pattern(line))
    # `leaves_out` is None for comments and blank lines.
    return [pattern for pattern in patterns if pattern.leaves_out is not None]


def _local_excludes(checkout: Path) -> list[_Pattern]:
    """Read the patterns of a checkout's `.git/info/exclude`."""
    git = checkout / ".git"
    # In a submodule or a linked work tree, `.git` is a file that names git's real folder. For a
    # work tree, `commondir` there names the main repository's folder. For a submodule that second
    # `read_text` raises, and `git` is already right.
    with suppress(OSError, ValueError):
        if git.is_file():
            git = checkout / git.read_text("utf-8").removeprefix("gitdir:").strip()
            git /= (git / "commondir").read_text("utf-8").strip()
    return _patterns_in(git / "info" / "exclude")


class GitRules:
    """The ignore files of the folder `top` and of the folders in it."""

    def __init__(self, top: Path, reads_top: bool = True) -> None:
        """Read nothing yet. Without `reads_top`, only the ignore files of subfolders count."""
        self.top = top
        self._patterns: dict[Names, list[_Pattern]] = {}  # by folder, once they have been read
        if not reads_top:
            self._patterns[()] = []

    def ignores(self, names: Names, is_folder: bool) -> bool:
        """Tell whether git ignores this path from `top`. The caller checks the folders above it."""
        # The nearest ignore file decides, and in it the last line that matches.
        for depth in reversed(range(len(names))):
            folder = names[:depth]
            path_in_folder = names[depth:]
            for pattern in reversed(self._patterns_of(folder)):
                if pattern.matches(path_in_folder, is_folder):
                    return bool(pattern.leaves_out)
        return False

    def _patterns_of(self, names: Names) -> list[_Pattern]:
        """Return the patterns that one folder's ignore files hold, which are read only once."""
        if names not in self._patterns:
            folder = self.top.joinpath(*names)
            self._patterns[names] = _local_excludes(folder) + _patterns_in(folder / ".gitignore")
        return self._patterns[names]


def git_rules_for(folder: Path) -> Iterable[GitRules]:
    """Yield up to three sets of ignore rules for a folder, the strictest first.

    A user who names a folder wants its text, even if git ignores `data/` or `data/*`. So the caller
    tries each set in turn, until one leaves some text.
    """
    folder = folder.resolve()
    checkout = next(filter(is_checkout, (folder, *folder.parents)), None)
    # 1. All rules of the checkout around the folder, unless they ignore the folder itself.
    if checkout and checkout != folder:
        rules = GitRules(checkout)
        names = folder.relative_to(checkout).parts
        folders_on_the_way = [names[: depth + 1] for depth in range(len(names))]
        if not any(rules.ignores(step, is_folder=True) for step in folders_on_the_way):
            yield rules
    # 2. The ignore files in the folder and its subfolders.
    yield GitRules(folder)
    # 3. The ignore files in its subfolders alone.
    yield GitRules(folder, reads_top=False)


def is_checkout(folder: Path) -> bool:
    return (folder / ".git").exists()


class Skipping:
    """Decides which paths in the folder that the user named are skipped, and why."""

    def __init__(
        self, folder: Path, exclude: Sequence[str], git: GitRules | None, route: Names = ()
    ) -> None:
        """Compile the patterns of `data.exclude`. With no `git`, no ignore file counts.

        If `folder` holds an archive's files, `route` is the archive's path from the folder that the
        user named. The patterns see it in front of each path.
        """
        self._route = route
        self._git = git
        self._folder_in_checkout = folder.resolve().relative_to(git.top).parts if git else ()
        self.used_patterns: set[str] = set()  # the lines of `exclude` that have matched a path
        try:
            self._excludes = [_Pattern(line) for line in exclude]
        except (ValueError, re.error) as error:
            raise UserError(
                f"data.exclude has a line that is no pattern ({error}). Write it as in .gitignore."
            ) from None

    @property
    def git_ignores_every_name(self) -> bool:
        """Whether a wildcard like `data/*` ignores every file here that no `!` line brings back."""
        unlikely_name = "\ufffd"  # only a wildcard matches it
        return self._is_ignored_by_git((unlikely_name,), is_folder=False)

    def reason(self, names: Names, is_folder: bool) -> str | None:
        """Say why a path is skipped, or return None. `data.exclude` has the last word.

        `names` is the path from the folder, like ("notes", "a.txt").
        """
        path = (*self._route, *names)
        matching = [pattern for pattern in self._excludes if pattern.matches(path, is_folder)]
        self.used_patterns.update(pattern.line for pattern in matching)
        if matching:  # the last one decides, and with a "!" it keeps the path
            return EXCLUDED if matching[-1].leaves_out else None
        if self._is_ignored_by_git(names, is_folder):
            return IGNORED
        if not is_folder and _LOCK_FILES.fullmatch(names[-1]):
            return LOCK_FILE
        return None

    def _is_ignored_by_git(self, names: Names, is_folder: bool) -> bool:
        if not self._git:
            return False
        return self._git.ignores((*self._folder_in_checkout, *names), is_folder)
