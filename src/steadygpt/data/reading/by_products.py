"""What steadygpt or an editor has left in a folder of text, and is never read as text."""

import re
from pathlib import Path

from steadygpt.support import files
from steadygpt.support.files import EXPORT_MANIFEST, LOGS

# An editor's lock or backup, like ~$a.docx, a.txt~, #a.txt# or a.bak.
_EDITORS_FILE = re.compile(r"~\$.*|.*~|#.*#|.*\.bak", re.IGNORECASE)


def is_by_product(file: Path) -> bool:
    """Tell whether `report`, `export` or an editor has left this file."""
    if file.name == "report.html" or file.suffix == ".Modelfile":
        with file.open("rb") as opened:
            head = opened.read(1000)
        return b"steadygpt" in head  # a user's own file of that name does not say so
    manifest = file.with_name(EXPORT_MANIFEST)
    if manifest.exists():
        # An export lists each file that it wrote in its manifest.
        return file == manifest or f'"{file.name}"' in manifest.read_text(errors="replace")
    return bool(_EDITORS_FILE.fullmatch(file.name))


def is_our_output(folder: Path) -> bool:
    """Tell whether steadygpt writes this folder: a run, the folder of runs, or the cache.

    Such a folder is never read as text. Otherwise a run inside its own data folder would change its
    training text with each file that it writes, and could not be resumed.
    """
    is_run = (folder / "run.json").is_file() and (folder / "checkpoints").is_dir()
    return is_run or folder.name == LOGS or folder.absolute() == files.cache_root().absolute()
