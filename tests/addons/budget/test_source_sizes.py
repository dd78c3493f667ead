"""`--budget` goes by the text in a source, and not by the size of its files."""

import gzip
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from steadygpt.addons.budget import source_sizes, text_rules
from steadygpt.addons.budget.machine import Machine
from steadygpt.data.settings import TextSettings
from steadygpt.support.timing import Stopwatch
from tests.addons.documents.files import mail, mailbox, pdf, write, zipped

QUICK = "--trainer.accelerator=cpu", "--data.tokenizer=bytes", "--json"
PICTURE = b"\xff\xd8\xff\xe0\0" + random.Random(0).randbytes(100_000)
needs_documents = pytest.mark.needs_addon("documents")


@pytest.fixture(autouse=True)
def small_sizes(project, monkeypatch):
    """So that a few hundred kB stand for a large source."""
    monkeypatch.setattr(text_rules, "FEWEST_SAMPLED_BYTES", 30_000)
    monkeypatch.setattr(text_rules, "VALIDATION_BYTES", 5_000)
    monkeypatch.setattr(source_sizes, "ENOUGH_TEXT_BYTES", 40_000)
    monkeypatch.setattr(source_sizes, "START_BYTES", (2**14, 2**19))


def lines(count, seed=0):
    """Return lines of 50 bytes each, with their line ends."""
    draws = random.Random(seed)
    return [f"The number {draws.randbytes(16).hex()} came." for _ in range(count)]


def text(count, seed=0):
    return "\n".join(lines(count, seed)) + "\n"


def with_picture(message):
    message.add_attachment(PICTURE, maintype="image", subtype="jpeg")
    return message


def pdf_with_picture(count, seed=0):
    """Return a PDF with so many lines, and a megabyte that is no text."""
    return pdf(*(lines(20, seed + page) for page in range(count // 20))) + b" " * 1_000_000


def chosen(steady, path):
    return steady("review", "--data.path", path, "--budget=1e9", *QUICK).json()["chosen"]


@needs_documents
def test_equal_texts_get_equal_weights_whatever_is_attached(steady):
    # Only the first mails have attachments, so the mailbox's start misleads about its size.
    mails = [mail(text(100, seed)) for seed in range(40)]
    write("a.mbox", mailbox(*map(with_picture, mails[:10]), *mails[10:]))
    write("b.txt", text(4000, seed=99))
    weights = chosen(steady, "[a.mbox,b.txt]")["data.weights"]
    assert weights == pytest.approx([0.5, 0.5], abs=0.02)


def write_mailbox():
    return write("a.mbox", mailbox(*(with_picture(mail(text(80, seed))) for seed in range(10))))


def write_pdf():
    return write("a.pdf", pdf_with_picture(800))


def write_archive():
    photos = {f"{number}.jpg": PICTURE for number in range(60)}
    return write("a.zip", zipped(photos | {"notes.txt": text(800)}))


def write_records():
    rows = [{"text": text(8, seed), "vector": [0.5] * 3000} for seed in range(100)]
    return write("a.jsonl", "\n".join(map(json.dumps, rows)))


def write_array():
    rows = [{"text": text(8, seed), "vector": [0.5] * 3000} for seed in range(100)]
    return write("a.json", json.dumps(rows, indent=0))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "write_source",
    [
        pytest.param(write_mailbox, marks=needs_documents),
        pytest.param(write_pdf, marks=needs_documents),
        pytest.param(write_archive, marks=needs_documents),
        write_records,
        write_array,
    ],
)
def test_a_little_text_in_large_files_is_planned_as_a_little_text(steady, write_source):
    plan = chosen(steady, write_source())
    assert plan["data.val_fraction"] == 0.1 and "data.max_train_bytes" not in plan


def measured_bytes(path):
    return source_sizes.size_of_source(TextSettings(paths=(path,)), 0, None).text_bytes


def test_packed_records_are_measured_by_their_start(monkeypatch):
    monkeypatch.setattr(source_sizes, "START_BYTES", (2**21,))
    rows = [json.dumps({"text": text(10, n), "notes": lines(30, -n)}) for n in range(4000)]
    write("a.jsonl.gz", gzip.compress("\n".join(rows).encode(), 1))
    assert measured_bytes("a.jsonl.gz") == pytest.approx(2_000_000, rel=0.2)


def test_a_table_is_measured_by_its_start_though_its_cells_have_many_lines():
    rows = [f'{number},"{text(20, number)}",{"0" * 1000}\n' for number in range(600)]
    # A damaged row at the end shows that the reading stops before it.
    write("a.csv", "id,text,code\n" + "".join(rows) + '600,"')
    assert measured_bytes("a.csv") == pytest.approx(600_000, rel=0.05)


def test_parquet_is_measured_by_its_first_rows():
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    columns = {"text": [text(2, n) for n in range(1000)], "photo": [PICTURE[:999]] * 1000}
    parquet.write_table(pyarrow.table(columns), "a.parquet")
    assert measured_bytes("a.parquet") == 100_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_plain_text_counts_as_its_size(encoding):
    for number in range(9):
        write(f"texts/{number}.txt", text(500 * number).encode(encoding))
    assert measured_bytes("texts") == sum(file.stat().st_size for file in Path("texts").iterdir())


def reading_a_file_takes(seconds, monkeypatch):
    """Stop all clocks but the reading's, which moves on by this much when a file is opened."""
    clock = SimpleNamespace(now=0.0)
    stock = source_sizes.FileFormat.documents

    def documents(*arguments):
        clock.now += seconds
        return stock(*arguments)

    monkeypatch.setattr(source_sizes.FileFormat, "documents", documents)
    monkeypatch.setattr(source_sizes, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Stopwatch, "elapsed", lambda self: 0.0)
    monkeypatch.setattr(Machine, "flops_per_second", lambda self, width: 1e9)
    monkeypatch.setattr("steadygpt.addons.budget.device_rules.time_a_step", lambda *_: 0.1)
    return clock


@needs_documents
def test_documents_that_are_slow_to_read_are_refused_after_a_few(steady, monkeypatch):
    clock = reading_a_file_takes(1, monkeypatch)
    for number in range(30):
        write(f"papers/{number}.pdf", pdf(*(lines(50, page) for page in range(10))))
    steady("fit", "--data.path=papers", "--budget=20s").refused("about 30", "raise --budget")
    assert clock.now == 2


@needs_documents
def test_one_document_that_is_slow_to_read_is_refused(steady, monkeypatch):
    reading_a_file_takes(15, monkeypatch)
    steady("fit", "--data.path", write_pdf(), "--budget=20s").refused("a.pdf", "raise --budget")


@needs_documents
def test_large_documents_that_are_quick_to_read_are_not_refused(steady, monkeypatch):
    reading_a_file_takes(0.1, monkeypatch)
    monkeypatch.setattr(source_sizes, "PLAIN_BYTES_PER_SECOND", 1e5)  # 50 s for files of this size
    for number in range(5):
        write(f"scans/{number}.pdf", pdf_with_picture(100, seed=10 * number))
    steady("review", "--data.path=scans", "--budget=20s", *QUICK).ok()
