"""The text of documents beside other programs', and how preparing them grows with their size."""

import math
import re
import shutil
import subprocess
import tempfile
import unicodedata
from argparse import Namespace
from collections import Counter
from pathlib import Path

from benchmarks import ROOT
from benchmarks.processes import Figures, call
from benchmarks.rounds import Row, in_turn, print_table
from benchmarks.suites.data import growth_cells, prepare_cold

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
LEAST_CHARACTERS = 3_000_000  # in the smaller of the two inputs that are timed


def agreement(options: Namespace) -> None:
    """Count the words of each document in --texts that we and another program both find."""
    print_table("The text of documents", map(_compare_words, options.texts))


def _compare_words(file: Path) -> Row:
    """Count the words that both programs find in a file, in any order."""
    program, command = PEERS[file.suffix]
    peer = subprocess.run(["sh", "-c", command, "sh", file], capture_output=True, check=True)
    peer_words = _words(peer.stdout.decode(errors="replace"))
    our_words = _words(call(read_document, file)["text"])
    shared_count = (our_words & peer_words).total()
    return {
        "File": file.name,
        "Peer": program,
        "Words": f"{our_words.total():,}",
        "Our words that it has": f"{shared_count / our_words.total():.1%}",
        "Its words that we have": f"{shared_count / peer_words.total():.1%}",
    }


def _words(text: str) -> Counter[str]:
    """Count the runs of letters, since programs differ in how they draw lists and tables."""
    # "2. naïve_x" has the runs "naïve" and "x".
    return Counter(re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", text)))


def read_document(path: str) -> Figures:
    """Return the `text` that steadygpt finds in a file."""
    from steadygpt.data.reading.opening import opener_for
    from steadygpt.seams.files import FileToOpen

    file = Path(path)
    opener = opener_for(file, file.name)
    documents = opener.read(FileToOpen(file, file.name, encoding=None, note=lambda what: None))
    return {"text": "\n".join("".join(blocks) for blocks in documents)}


def documents(options: Namespace) -> None:
    """Prepare each document in --texts, repeated to 3 MB of text and to ten times that."""
    print_table("Preparing documents", (_growth(file, options) for file in options.texts))


def _growth(file: Path, options: Namespace) -> Row:
    """Prepare copies of a file, in turn with ten times as many."""
    copy_count = 1
    if not options.toy:
        copy_count = math.ceil(LEAST_CHARACTERS / len(call(read_document, file)["text"]))
    other_text = ROOT / "LICENSE"  # training would lose all its copies of a held-out part
    with tempfile.TemporaryDirectory() as folder:
        single = call(write_copies, file, copy_count, Path(folder, "single"))["path"]
        tenfold = call(write_copies, file, 10 * copy_count, Path(folder, "tenfold"))["path"]
        contenders = {
            "the copies": lambda _: prepare_cold(single, "bytes", other_text),
            "ten times as many": lambda _: prepare_cold(tenfold, "bytes", other_text),
        }
        results = in_turn(contenders, options.rounds)
    return {"File": file.name} | growth_cells(*results.values())


def write_copies(path: str, copy_count: int, folder: str) -> Figures:
    """Join copies into one file where its kind allows that, and else a zip. Return its `path`."""
    file = Path(path)
    Path(folder).mkdir()
    joined = Path(folder, file.name)
    if file.suffix == ".pdf":
        import pypdfium2

        document = pypdfium2.PdfDocument.new()
        for _ in range(copy_count):
            document.import_pages(pypdfium2.PdfDocument(file))
        document.save(joined)
    elif file.suffix in (".mbox", ".html", ""):
        joined.write_bytes(file.read_bytes() * copy_count)
    else:
        for number in range(copy_count):
            shutil.copy(file, Path(folder, f"{number}{file.suffix}"))
        return {"path": shutil.make_archive(folder, "zip", folder)}
    return {"path": str(joined)}
