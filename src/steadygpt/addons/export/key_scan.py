"""Finding keys and passwords in source that is about to be exported, with detect-secrets.

The scanner reads a line at a time, and knows a password only in the form `password = "..."`. So it
is given each string of the source in that form, under the name that stands before it.
"""

import ast
import linecache
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from detect_secrets.filters.heuristic import is_sequential_string, is_templated_secret
from detect_secrets.plugins.base import BasePlugin, RegexBasedDetector
from detect_secrets.plugins.high_entropy_strings import Base64HighEntropyString
from detect_secrets.settings import default_settings, get_plugins

ALLOWING_COMMENT = "# pragma: allowlist secret"  # the scanner's own
# The scanner's 4.5 bits misses a third of random keys of 32 characters.
_ENTROPY_LIMIT_BITS = 4.2
_LONG_ALPHANUMERIC_RUN = re.compile("[A-Za-z0-9]{16}")  # which a random key has, and few names do
_CAPITALIZED_WORD = re.compile("[A-Z][a-z]{3,}")  # like "Model"
_WORD_BORDER = re.compile(r"[\s?&=\"']")  # as in "Bearer KEY" and "?user=me&key=KEY"
_NAME = re.compile(r"[\w.-]+")  # like api_key, or X-Api-Key
# In `password: str = "..."`, the string's name is not `str`.
_ANNOTATIONS = ("str", "bytes", "Final", "Optional")


@dataclass(frozen=True, order=True)
class Finding:
    """Where a key stands. It does not hold the key, so it is safe to print."""

    file: str
    line: int


class _TokenDetector(RegexBasedDetector):
    """The tokens that are common in this field, and that the scanner has no rule for."""

    secret_type = "Access Token"
    denylist = (
        # The hub's, "hf_...", and those of OpenAI and others, "sk-...".
        re.compile(r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,})"),
        # A long word with a digit, under a name like `api_key` or `auth_header`.
        re.compile(r'(?i)(?:token|key|auth\w*|credentials?) = "((?=[^"]*\d)[\w+/=.-]{16,})"'),
    )


def find_keys(statements: Mapping[str, list[ast.stmt]]) -> list[Finding]:
    """Find the lines that seem to hold an API key or a password, in the code to be exported.

    `statements` is keyed by file path. A line with a "pragma: allowlist secret" comment is skipped.
    """
    findings = set()
    # The default settings stay offline: they never send a key to its provider for verification.
    with default_settings() as settings:
        settings.disable_plugins("IPPublicDetector")  # an address is no key
        settings.configure_plugins(
            [{"name": "Base64HighEntropyString", "limit": _ENTROPY_LIMIT_BITS}]
        )
        detectors = [*get_plugins(), _TokenDetector()]
        for file, body in statements.items():
            for name, string in _named_strings(body):
                if _holds_key(detectors, name, _text_of(string)) and not _is_allowed(file, string):
                    findings.add(Finding(file, string.lineno))
    return sorted(findings)


def _holds_key(detectors: list[BasePlugin], name: str, text: str) -> bool:
    """Tell whether any detector finds a secret in the string `text`, assigned to `name`."""
    # A key may also be one word of a header, or one field of a URL's query.
    long_words = [word for word in _WORD_BORDER.split(text) if _LONG_ALPHANUMERIC_RUN.search(word)]
    candidates = dict.fromkeys([text, *long_words])  # without repeats
    # The detectors recognize a password only in an assignment, so write each candidate as one.
    lines = [f'{name} = "{value}"' for value in candidates]
    for detector in detectors:
        for line in lines:
            for secret in detector.analyze_line(filename="export.py", line=line):
                if not _is_harmless(detector, secret.secret_value or ""):
                    return True
    return False


def _is_harmless(detector: BasePlugin, value: str) -> bool:
    """Tell whether what the detector has found is an alphabet, a placeholder or a name.

    An alphabet is a sequence like "abcdefgh", and a placeholder is a template like "{secret}".
    """
    if isinstance(detector, Base64HighEntropyString) and _reads_as_name(value):
        return True
    return is_sequential_string(value) or is_templated_secret(value)


def _reads_as_name(value: str) -> bool:
    """Tell whether a string is made of words, as the name of a class or of a hub model is.

    A long name can look random enough to the entropy detector, and would be reported as a key.
    """
    letters_in_words = sum(len(word) for word in _CAPITALIZED_WORD.findall(value))
    is_mostly_words = letters_in_words > len(value) / 2  # like "AutoModelForCausalLM"
    has_only_short_runs = not _LONG_ALPHANUMERIC_RUN.search(value)  # like "openai-community/gpt2"
    return is_mostly_words or has_only_short_runs


def _is_allowed(file: str, string: ast.Constant) -> bool:
    """Tell whether the string's last line has the comment which says that it is no secret."""
    last_line = string.end_lineno or string.lineno
    return ALLOWING_COMMENT in linecache.getline(file, last_line)


def _named_strings(body: list[ast.stmt]) -> Iterator[tuple[str, ast.Constant]]:
    """Yield (name, string) for each string in these statements.

    The name is the word before the string: a variable, an argument, a dict's key, or the first
    argument of `os.getenv`. It is "" if there is none.
    """
    for node in ast.walk(ast.Module(body, type_ignores=[])):
        if not isinstance(node, ast.stmt):
            continue
        words = sorted(_words_in(node), key=_position)
        for previous, word in pairwise([None, *words]):
            if isinstance(word, ast.Constant):  # a string, since `_words_in` yields no numbers
                yield _as_variable(_text_of(previous)), word


def _as_variable(text: str) -> str:
    """Return a name as a variable would spell it, and "" for a text that is no name.

    The scanner looks for names like `api_key`, so the header `X-Api-Key` becomes `X_Api_Key`.
    """
    return text.replace("-", "_") if _NAME.fullmatch(text) else ""


def _words_in(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the names and strings of a statement, without those of the statements inside it.

    `_named_strings` visits each inner statement by itself. Type annotations like `str` are skipped,
    since they stand between a variable and its value.
    """
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            continue
        text = _text_of(child)
        if text and text not in _ANNOTATIONS:
            yield child
        yield from _words_in(child)


def _position(word: Any) -> tuple[int, int]:
    """Return the line and the column of a name or a string, to sort them into reading order."""
    if isinstance(word, ast.Attribute):
        # The node of `self.password` begins at `self`, so take its last letter.
        return word.end_lineno or 0, (word.end_col_offset or 0) - 1
    return word.lineno, word.col_offset


def _text_of(node: ast.AST | None) -> str:
    """Return a name or a string as text, and "" for any other node."""
    match node:
        case ast.Constant(value=bytes(content)):
            return content.decode("latin-1")
        case ast.Constant(value=str(text)) | ast.Name(id=text) | ast.Attribute(attr=text):
            return text
        case ast.arg(arg=text) | ast.keyword(arg=str(text)):
            return text
    return ""
