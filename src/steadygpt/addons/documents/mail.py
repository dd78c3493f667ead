"""Each mail of a mailbox as a document: what its sender wrote, without headers or attachments."""

import email
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from email.message import Message
from itertools import chain, pairwise
from typing import TextIO, cast

import chardet

from steadygpt.addons.documents import limits
from steadygpt.addons.documents.limits import PastLimit
from steadygpt.addons.documents.page_styles import Attributes
from steadygpt.addons.documents.replies import own_text, unwrapped
from steadygpt.addons.documents.web_pages import PageText
from steadygpt.data.reading.decoding import clean_text, open_unpacked
from steadygpt.seams.files import Documents, FileToOpen
from steadygpt.seams.shipped_files import HEADER_NAME, MAIL_SEPARATOR, is_utf16
from steadygpt.support import display

_READ_AS_MAIL_NOTE = "read as mail, without headers, attachments and quoted replies"
_TRANSFER_ENCODING = "Content-Transfer-Encoding"
# Mail programs declare these character sets, but really write their supersets.
_SUPERSETS = {"iso-8859-1": "cp1252", "gb2312": "gb18030", "ks_c_5601-1987": "cp949"}


def read(file: FileToOpen) -> Documents:
    """Yield what the sender of each mail wrote, as one document: a list with one text block.

    A mail without such text gives an empty document, so that the data card counts it as dropped.
    """
    file.note(_READ_AS_MAIL_NOTE)
    for raw_mail in _raw_mails(file):
        try:
            texts = _texts_in(email.message_from_bytes(raw_mail), file)
        except (RecursionError, PastLimit):  # from nested parts, or from nested HTML
            file.note("a mail that is nested too deeply was left out")
            continue
        text = own_text("\n\n".join(texts))
        yield [text + "\n" if text else ""]


# Cutting a mailbox into mails


def _raw_mails(file: FileToOpen) -> Iterator[bytes]:
    """Yield the bytes of each mail in the file, repaired so that `email` can parse them."""
    with open_unpacked(file.path, file.label) as opened:
        # Each mail has its own encoding, and Latin-1 passes any byte through unchanged.
        # But an editor may have saved the whole file as UTF-16.
        is_saved_as_utf16 = is_utf16(opened.read(2))
        opened.seek(0)
        mailbox = io.TextIOWrapper(opened, "utf-16" if is_saved_as_utf16 else "latin-1", "replace")
        for mail in _mails_in(mailbox, file.label):
            mended = _with_repaired_headers(_without_emlx_wrapper(mail.lstrip("\n ")))
            yield mended.encode("utf-8" if is_saved_as_utf16 else "latin-1")


def _mails_in(mailbox: TextIO, label: str) -> Iterator[str]:
    """Yield each mail of a mailbox, without the line that separates it from the one before.

    A separator is a line like "From ann@example.org Mon Jun  1 09:00:00 2020" with a header below
    it. Python's `mailbox` cannot read a packed file, and cuts at any sentence that begins with
    "From".
    """
    most_bytes = limits.MOST_DOCUMENT_BYTES
    # Read lines until `readline` returns "" at the file's end. The limit keeps an endless line
    # from filling the memory.
    lines = iter(lambda: mailbox.readline(most_bytes + 1), "")
    first_line = next(lines, "").removeprefix("\xef\xbb\xbf")  # UTF-8's byte order mark
    mail = io.StringIO()
    has_content = False  # the separator at the top of the file has no mail before it
    # The closing "" gives the last line a `next_line` too.
    for line, next_line in pairwise(chain([first_line], lines, [""])):
        is_separator = MAIL_SEPARATOR.match(line) and HEADER_NAME.match(next_line)
        if is_separator:
            if has_content:
                yield mail.getvalue()
            mail = io.StringIO()
            continue
        has_content = has_content or not line.isspace()
        # A mailbox writes ">" before a line that could be taken for a separator.
        mail.write(line[1:] if line.startswith(">From ") else line)
        if mail.tell() > most_bytes:
            excess = f"has a mail larger than the limit of {display.size(most_bytes)}"
            raise PastLimit(label, excess, "Export it without that mail")
    yield mail.getvalue()


def _without_emlx_wrapper(mail: str) -> str:
    """Take a mail out of Apple Mail's .emlx format. Any other mail is returned as it is.

    That format has the mail's length on the first line, and its flags in XML at the end.
    """
    first_line, _, rest = mail.partition("\n")
    if not first_line.strip().isdigit():
        return mail
    before_flags, flags, _ = rest.rpartition("<?xml")
    return before_flags if flags else rest


def _with_repaired_headers(mail: str) -> str:
    """Indent the second line of any header that was wrapped without an indent.

    `email` would take such a line for the start of the body, with all later headers in it.
    """
    if not HEADER_NAME.match(mail):
        return mail
    headers, empty_line, body = mail.partition("\n\n")
    lines = headers.split("\n")
    last_header = max(number for number, line in enumerate(lines) if HEADER_NAME.match(line))
    for number in range(last_header):
        begins_header = HEADER_NAME.match(lines[number])
        is_indented = lines[number].startswith((" ", "\t"))
        if not (begins_header or is_indented):
            lines[number] = " " + lines[number]
    return "\n".join(lines) + empty_line + body


# The text of one mail


def _texts_in(part: Message, file: FileToOpen) -> list[str]:
    """Return the texts that a mail program shows as the body of a mail, or of one part of it."""
    content_type = part.get_content_type()
    if part.get_content_disposition() == "attachment" or part.get_filename():
        return []
    if content_type == "text/plain":
        return [_plain_text(part, file)]
    if content_type == "text/html":
        output = io.StringIO()
        html = _decoded(part, file)
        _MailText(file.label, output).read(lambda: io.StringIO(html))
        return [output.getvalue()]
    if part.get_content_maintype() != "multipart":
        return []
    # It claims to have parts, but `email` has found no boundary between them.
    if not part.is_multipart():
        file.note("a damaged mail, whose parts cannot be told apart, was left out")
        return []

    children = cast(list[Message], part.get_payload())
    if content_type == "multipart/mixed":  # all its parts are shown, one after another
        return list(chain.from_iterable(_texts_in(child, file) for child in children))
    # Any other multipart holds a single body, in several forms or beside its pictures or signature.
    # So the first child with any text is the body.
    for child in children:
        texts = _texts_in(child, file)
        if any(text.strip() for text in texts):
            return texts
    return []


def _plain_text(part: Message, file: FileToOpen) -> str:
    """Decode a text/plain part. If it is `format=flowed` (RFC 3676), undo its line wrapping."""
    text = _decoded(part, file)
    if str(part.get_param("format")).lower() != "flowed":
        return text
    return unwrapped(text, drops_space=str(part.get_param("delsp")).lower() == "yes")


def _decoded(part: Message, file: FileToOpen) -> str:
    """Decode a part's bytes in the first encoding that fits.

    The order is UTF-8, the encoding that the part declares, `data.encoding`, and chardet's guess.
    """
    content = _content_of(part)
    declared = part.get_content_charset("us-ascii")  # the default, if the part declares none
    encodings = [_SUPERSETS.get(declared, declared), file.encoding or "utf-8"]
    # For pure ASCII the declared encoding stays first. It may be ISO 2022, which spells Japanese
    # in ASCII bytes, and UTF-8 would accept those and leave them garbled.
    if not content.isascii():
        encodings.insert(0, "utf-8")
    for encoding in encodings:
        with suppress(ValueError, LookupError):  # the bytes do not fit, or the name is unknown
            return _cleaned(content.decode(encoding))
    file.note("a mail does not name its true encoding, so that was inferred")
    inferred = chardet.detect(content, prefer_superset=True)["encoding"] or "utf-8"
    return _cleaned(content.decode(inferred, "replace"))


def _content_of(part: Message) -> bytes:
    """Return a part's bytes, with its transfer encoding, like base64, undone."""
    # Cut the header to its first word: `email` does not decode "base64 " with anything after it.
    first_word = re.search(r"[\w-]+", str(part.get(_TRANSFER_ENCODING, "")))
    if first_word:
        part.replace_header(_TRANSFER_ENCODING, first_word[0])
        if first_word[0].lower() == "quoted-printable":
            _unpad_soft_breaks(part)
    return cast(bytes, part.get_payload(decode=True))


def _unpad_soft_breaks(part: Message) -> None:
    """Drop any spaces after the "=" that continues a line of quoted-printable.

    The format allows them, but `email` would then leave the "=" and the line end inside a word.
    """
    encoded = str(part.get_payload())
    # A faulty part with bytes beyond ASCII is left alone, since `set_payload` would garble them.
    if encoded.isascii():
        part.set_payload(re.sub(r"=[ \t]+\n", "=\n", encoded))


def _cleaned(text: str) -> str:
    """Normalize a text and its line ends, and drop any NULs and halves of surrogate pairs."""
    return clean_text(text.replace("\0", "").encode(errors="ignore").decode())


class _MailText(PageText):
    """Turns a mail in HTML into text, with a line ">" in place of each quoted mail."""

    def leaves_out(self, tag: str, attributes: Attributes) -> bool:
        """Tell whether an element is left out, and write ">" if it is a quoted mail.

        Such a <blockquote> has type="cite", or a class like "gmail_quote". By the ">", `own_text`
        later finds and drops the line that introduces the quotation.
        """
        is_marked = attributes.get("type") == "cite" or "quote" in attributes.get("class", "")
        if tag == "blockquote" and is_marked:
            self.widen_gap("\n")
            self.write(">")
            return True
        return super().leaves_out(tag, attributes)
