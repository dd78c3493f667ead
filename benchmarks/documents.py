"""The text of documents beside other programs', and how preparing them grows with their size."""

import re
import shutil
import subprocess
import tempfile
import unicodedata
from argparse import Namespace
from collections import Counter
from pathlib import Path

import pypdfium2

from benchmarks import ROOT
from benchmarks.measuring import Figures, column, contender, in_turn, print_table, ratio
from steadygpt.data.reading.opening import opener_for
from steadygpt.seams.files import FileToOpen

_PANDOC = 'pandoc --to plain --wrap none --columns 5000 "$1"'
_W3M = 'w3m -dump -T text/html -I utf-8 -O utf-8 -cols 5000 "$1"'
# mshow prints whole mails, so its quoted lines and its titles of parts are filtered out.
_MBLAZE = (
    'box=$(mktemp -d); mmkdir "$box"; mdeliver -M "$box" < "$1"; '
    'for mail in "$box"/*/*; do mshow -N -n -h "" -A text/plain "$mail"; done '
    '| grep -av "^ *>\\|^--- [0-9]"; rm -r "$box"'
)
# By suffix: another program, and the shell command by which it prints the text of the file "$1".
PEERS = {
    ".pdf": ("pdftotext", 'pdftotext "$1" -'),
    **dict.fromkeys((".docx", ".epub", ".odt", ".rtf"), ("pandoc", _PANDOC)),
    ".doc": ("antiword", 'antiword -w 0 "$1"'),
    ".html": ("w3m", _W3M),
    ".mbox": ("mblaze", _MBLAZE),
    "": ("w3m", _W3M),  # a wiki dump
}
LEAST_TEXT_BYTES = 3 * 10**6  # in the smaller of the two inputs that are timed


def agreement(options: Namespace) -> None:
    """For each of `--texts`, the words that we and another program both find, in any order."""
    rows = []
    for file in options.texts:
        program, command = PEERS[file.suffix]
        printed = subprocess.run(["sh", "-c", command, "sh", file], capture_output=True, check=True)
        theirs = _words(printed.stdout.decode(errors="replace"))
        ours = _words(_text_of(file))
        shared = (ours & theirs).total()
        shares = [f"{shared / words.total():.1%}" for words in (ours, theirs)]
        rows.append([file.name, program, f"{ours.total():,}", *shares])
    headings = ["File", "Peer", "Words", "Of ours, in theirs", "Of theirs, in ours"]
    print_table("The text of documents", headings, rows)


def documents(options: Namespace) -> None:
    """Prepare each of `--texts`, repeated to about 3 MB of text and to ten times that."""
    rows = []
    for file in options.texts:
        copies = 1 + LEAST_TEXT_BYTES // len(_text_of(file))
        with tempfile.TemporaryDirectory() as folder:
            inputs = [_repeated(file, n, Path(folder, str(n))) for n in (copies, 10 * copies)]
            field = {str(path): lambda _, path=path: _prepare(path) for path in inputs}
            one, ten = in_turn(field, options.rounds).values()
        rows.append([file.name])
        for key, digits in (("work_seconds", 2), ("peak_gb", 3)):
            rows[-1] += [column(one, key, digits), column(ten, key, digits), ratio(ten, one, key)]
    headings = ["File", "Seconds", "Seconds, 10x", "Ratio", "Peak GB", "Peak GB, 10x", "Ratio"]
    print_table("Preparing documents", headings, rows)


def _text_of(file: Path) -> str:
    opener = opener_for(file, file.name)
    opened = FileToOpen(file, file.name, encoding=None, note=lambda what: None)
    return "\n".join("".join(blocks) for blocks in opener.read(opened))


def _words(text: str) -> Counter[str]:
    """Count the runs of letters, since programs differ in how they draw lists and tables."""
    return Counter(re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", text)))


def _repeated(file: Path, copies: int, folder: Path) -> Path:
    """Make one long file of the copies where its kind allows that, and else a zip of them."""
    folder.mkdir()
    joined = folder / file.name
    if file.suffix == ".pdf":
        document = pypdfium2.PdfDocument.new()
        for _ in range(copies):
            document.import_pages(pypdfium2.PdfDocument(file))
        document.save(joined)
    elif file.suffix in (".mbox", ".html", ""):
        with joined.open("wb") as opened:
            opened.writelines([file.read_bytes()] * copies)
    else:
        for number in range(copies):
            shutil.copy(file, folder / f"{number}{file.suffix}")
        return Path(shutil.make_archive(str(folder), "zip", folder))
    return joined


def _prepare(path: Path) -> Figures:
    """Validate on another text, since training would lose all its copies of a held-out part."""
    with tempfile.TemporaryDirectory() as cache:
        return contender("preparing", path, "bytes", ROOT / "LICENSE", STEADYGPT_CACHE=cache)
