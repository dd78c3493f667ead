"""Importing a class of the user's by its dotted name, with a short message if that fails."""

import importlib
import traceback
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.support import display


def import_class(name: str) -> Any:
    """Import a class by a name like `my_file.MyClass`, or refuse with the place of the fault."""
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's file
        place = _place_of_fault(error)
        if place:
            remedy = f"Mend {place}."
        else:
            remedy = (
                "Name it as my_file.MyClass, with my_file.py in the current folder or on "
                "Python's path."
            )
        cause = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        raise UserError(f"Could not import {name} ({cause}). {remedy}") from None


def _place_of_fault(error: Exception) -> str | None:
    """Say at which file and line an import failed, or return None if it reached no file."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{display.short(Path(error.filename))}, line {error.lineno}"
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.name == "<module>":  # the first such frame is the top level of the user's file
            return f"{display.short(Path(frame.filename))}, line {frame.lineno}"
    return None
