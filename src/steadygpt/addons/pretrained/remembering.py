"""Keeping transformers' answers in the cache, since importing it takes seconds."""

import json
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from steadygpt import __version__
from steadygpt.data import cache
from steadygpt.errors import UserError
from steadygpt.support.files import write_text


def remembered(question: list[Any], ask: Callable[[], Any]) -> Any:
    """Return what `ask` gives, from the cache if it has been asked before.

    `question` is the cache's key, so it must hold all that the answer depends on. The answer must
    be a JSON value.
    """
    name = f"{cache.key(question, version('transformers'), __version__)}.json"
    with suppress(OSError, UserError, ValueError):  # it has not been asked, or the file is damaged
        return json.loads(cache.entry("downloads", name).read_bytes())
    answer = ask()
    with suppress(OSError, UserError):  # the cache may be read-only
        write_text(cache.entry("downloads", name), json.dumps(answer))
    return answer
