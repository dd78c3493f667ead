"""Small files of each kind, written by their specifications and not by the libraries under test."""

import io
import tarfile
import zipfile
from email.message import EmailMessage
from pathlib import Path

from tests.helpers import corpus_of, text_of

FIRST = "The baker weighed *two* sacks of flour & a bowl of crème fraîche."
SECOND = "1. Her son_in_law counted the [cold] loaves."
# Validation text of its own, so that all of the file under test is training text.
OTHER_TEXT = "Nobody came down to the ferry until the fog had lifted off the water. " * 3
# The marks of a .docx with a password: the old container's first bytes, and the name of its part.
LOCKED_WORD = (
    bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504) + "EncryptedPackage".encode("utf-16-le")
)


def corpus_from(path, **settings):
    Path("other.txt").write_text(OTHER_TEXT)
    return corpus_of(path, val_path="other.txt", **settings)


def documents_in(path, **settings):
    return text_of(corpus_from(path, **settings), "train").split("<|endoftext|>")


def notices_of(path, **settings):
    return "\n".join(corpus_from(path, **settings).card.warnings())


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def pdf(*pages, is_locked=False):
    """Each page is its lines of text, or None for one that has only a drawing."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for lines in pages:
        shown = " ".join(f"({line}) Tj T*" for line in lines or ())
        stream = f"BT /F1 10 Tf 12 TL 50 700 Td {shown} ET" if lines else "50 50 500 700 re f"
        objects.append(
            "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] "
            f"/Resources << /Font << /F1 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>"
        )
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    content = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(content):010} 00000 n \n"
        content += f"{number} 0 obj\n{body}\nendobj\n"
    key = "ab" * 32
    lock = f"/ID [<01> <01>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{key}> /U <{key}> >>"
    trailer = f"<< /Size {len(objects) + 1} /Root 1 0 R {lock if is_locked else ''} >>"
    return f"{content}{table}trailer\n{trailer}\nstartxref\n{len(content)}\n%%EOF\n".encode(
        "cp1252"
    )


def zipped(members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content, zipfile.ZIP_STORED if name == "mimetype" else None)
    return packed.getvalue()


def tarred(members, mode="w", links=()):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, target in dict(links).items():
            link = tarfile.TarInfo(name)
            link.type = tarfile.SYMTYPE
            link.linkname = target
            archive.addfile(link)
        for name, text in members.items():
            content = text.encode() if isinstance(text, str) else text
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def escaped(text):
    return text.replace("&", "&amp;")


def word_paragraph(text):
    return f"<w:p><w:r><w:rPr><w:b/></w:rPr><w:t>{escaped(text)}</w:t></w:r></w:p>"


def word(*paragraphs, more=""):
    schemas = "http://schemas.openxmlformats.org"
    body = "".join(map(word_paragraph, paragraphs)) + more
    return zipped(
        {
            "[Content_Types].xml": f'<Types xmlns="{schemas}/package/2006/content-types">'
            '<Override PartName="/word/document.xml" ContentType="application/vnd.openxmlformats-'
            'officedocument.wordprocessingml.document.main+xml"/></Types>',
            "_rels/.rels": f'<Relationships xmlns="{schemas}/package/2006/relationships">'
            f'<Relationship Id="a" Type="{schemas}/officeDocument/2006/relationships/officeDocument'
            '" Target="word/document.xml"/></Relationships>',
            "word/document.xml": f'<w:document xmlns:w="{schemas}/wordprocessingml/2006/main">'
            f"<w:body>{body}</w:body></w:document>",
        }
    )


def open_document(*paragraphs):
    names = "urn:oasis:names:tc:opendocument:xmlns"
    body = "".join(f"<text:p>{escaped(text)}</text:p>" for text in paragraphs)
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.text",
            "content.xml": f'<office:document-content xmlns:office="{names}:office:1.0" '
            f'xmlns:text="{names}:text:1.0"><office:body><office:text>{body}</office:text>'
            "</office:body></office:document-content>",
        }
    )


def page(*paragraphs):
    body = "".join(f"<p><i>{escaped(text)}</i></p>" for text in paragraphs)
    return f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{body}</body></html>'


def with_parts(content, parts):
    with zipfile.ZipFile(io.BytesIO(content)) as document:
        return zipped({name: document.read(name) for name in document.namelist()} | parts)


def epub(*chapters):
    """The chapters lie in the file last first, so that only the spine gives their order."""
    numbers = range(len(chapters))
    items = "".join(
        f'<item id="c{n}" href="{n}.xhtml" media-type="application/xhtml+xml"/>' for n in numbers
    )
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": "<container "
            'xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
            '<rootfile full-path="book.opf"/></rootfiles></container>',
            "book.opf": '<package xmlns="http://www.idpf.org/2007/opf" version="3.0">'
            f"<manifest>{items}</manifest><spine>{spine}</spine></package>",
            **{f"{n}.xhtml": page(chapters[n]) for n in reversed(numbers)},
        }
    )


def rtf(*paragraphs):
    body = "".join(rf"{{\b {text}}}\par " for text in paragraphs)
    body = "".join(char if char.isascii() else rf"\'{ord(char):x}" for char in body)
    return rf"{{\rtf1\ansi\ansicpg1252{{\fonttbl{{\f0 Times;}}}}{body}}}"


def wiki_dump(*articles):
    return "".join(
        f'<doc id="{n}" url="https://example.org/{n}" title="a > b">\n{escaped(text)}\n\n</doc>\n'
        for n, text in enumerate(articles)
    )


def mail(text, **how):
    message = EmailMessage()
    message["From"] = "ann@example.org"
    message["Subject"] = "A header"
    message.set_content(text, **how)
    return message


def mailbox(*mails):
    separator = b"From ann@example.org Mon Jun  1 09:00:00 2020\n"
    return b"".join(separator + bytes(message) + b"\n" for message in mails)
