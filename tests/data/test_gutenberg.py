"""An e-book loses its header and its licence, and the text around it loses nothing."""

from pathlib import Path

import pytest

from steadygpt.data.reading.gutenberg import without_gutenberg
from tests.helpers import corpus_of, text_of, write_jsonl

TERMS = "".join(f"{n}. You may pass on this Project Gutenberg work.\n" for n in range(300))
CLOSE = "Subscribe to our newsletter to hear about new\neBooks.\n"
FORMS = {
    "today": (
        "The Project Gutenberg eBook of The Ferry\n\nIt is for the use of anyone.\n"
        "*** START OF THE PROJECT GUTENBERG EBOOK THE FERRY ***\n",
        f"*** END OF THE PROJECT GUTENBERG EBOOK THE FERRY ***\n{TERMS}{CLOSE}",
    ),
    "wrapped": (
        "Project Gutenberg's The Ferry\n***START OF THIS PROJECT GUTENBERG EBOOK THE\nFERRY***\n",
        "End of Project Gutenberg's The Ferry\n"
        f" ***END OF THIS PROJECT GUTENBERG EBOOK THE\nFERRY***\n{TERMS}{CLOSE}",
    ),
    "small print": (
        f"**The Project Gutenberg Etext of The Ferry**\n{TERMS}"
        "*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*Ver.04.29.93*END*\n",
        "End of The Project Gutenberg Etext of The Ferry\n",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_book_is_read_alone_by_default(story, form):
    book = story.join(FORMS[form])
    Path("a.txt").write_bytes(book.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in ("a.txt", write_jsonl("a.jsonl", [book])):
        corpus = corpus_of(name)
        assert text_of(corpus, "train") + text_of(corpus, "val") == story
        assert "licence were dropped" in corpus.card.warnings()[0]
    assert "Gutenberg" in text_of(corpus_of("a.txt", strip_gutenberg=False), "train")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [999, 10**6])
def test_text_around_books_stays(story, form, size):
    book = story.join(FORMS[form])
    text = f"Some notes.\n{book}{book}{story}{book}More notes.\n"
    blocks = (text[at : at + size] for at in range(0, len(text), size))
    assert "".join(without_gutenberg(blocks, len)) == f"Some notes.\n{story * 4}More notes.\n"
