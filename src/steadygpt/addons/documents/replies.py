"""Taking out of a mail's text what its sender has only quoted or attached.

A quotation repeats another mail. If that mail is held out for validation, the quotation would
train the model on it.
"""

import re

# One of the headers above a mail that is quoted without marks. Outlook writes it first.
_FROM_HEADER = re.compile(
    r"\s*\*?(From|Von|De|Da|Van|Od|Från|Fra|Lähettäjä|Feladó|Kimden|От|Від|发件人|寄件者|差出人"
    r"|보낸 사람) ?[:：]"
)
# Some phones write all of those headers on the line of the divider above them.
_HEADERS_ON_ONE_LINE = re.compile(r"-{3,}[\w ]+-{3,} ?From: ")
_HEADER = re.compile(r"\s*\*?\w[\w -]{,20}[:：]")  # like "Sent:" or "*Subject:*"
_LINES_TO_SEARCH = 6  # for a quoted mail's headers, of which some may wrap onto a second line
_LEAST_HEADERS = 3
_ADDRESS_OR_SUBJECT = re.compile(
    r"\w@\w|(Subject|Betreff|Objet|Sujet|Asunto|Assunto|Oggetto|Onderwerp|Temat|Předmět|Ämne|Emne"
    r"|Aihe|Tárgy|Konu|Тема|主题|主旨|件名|제목) ?[:：]"
)
# A line above those headers: "________", "-----Original Message-----", "Begin forwarded message:".
_TITLED_DIVIDER = re.compile(r"\s*([-_]{2,}[^-_].{,120}[-_]{2,}|Begin forwarded message:)\s*")
_DIVIDER = re.compile(rf"\s*[-_]{{2,}}\s*|{_TITLED_DIVIDER.pattern}")
# What a line that introduces a quotation has before its colon: an address, a time, or a verb.
_INTRODUCES = re.compile(r"\w@\w|\d:\d\d|\b(wrote|writes|schrieb|schreef|écrit|escribió|scritto)\b")
_DATE = re.compile(r"\b(19|20)\d\d\b|\d:\d\d")  # a year or a time
_ENGLISH_INTRODUCTION = re.compile(r"\s*On .{,80}\d:\d\d.{,200} wrote:\s*")
_LONGEST_INTRODUCTION = 300

# What is attached inside the text.
_ATTACHMENT = re.compile(
    r"^begin [0-7]{3} .+\n(?:[ -`]*\n)+end$"  # a file in uuencode
    r"|^-----BEGIN PGP SIGNED MESSAGE-----\n(?:Hash: .*\n)*"
    r"|^-----BEGIN PGP [A-Z ]+-----\n(?:(?!-----).*\n)*-----END PGP [A-Z ]+-----"
    r"|^-{14} next part -{14}\n(?s:.*)",  # a list's archive says there what it has removed
    re.MULTILINE,
)


def own_text(text: str) -> str:
    """Return a mail's text without quotations, the lines that introduce them, and attachments."""
    lines = _above_unmarked_quotation(_ATTACHMENT.sub("", text).split("\n"))
    own_lines: list[str] = []
    is_after_quotation = False
    for line in lines:
        if not _is_quoted(line):
            own_lines.append(line.rstrip())
            if line.strip():  # a blank line does not end a quotation
                is_after_quotation = False
        elif not is_after_quotation:  # a quotation begins, and one empty line takes its place
            _drop_introduction(own_lines)
            own_lines.append("")
            is_after_quotation = True
    return re.sub(r"\n{3,}", "\n\n", "\n".join(own_lines)).strip("\n")


def unwrapped(text: str, drops_space: bool) -> str:
    """Join the lines of a mail in `format=flowed`, where a closing space continues a line.

    `drops_space` is the mail's `delsp=yes`: that space is only a mark, and no part of the text.
    """
    pieces = []
    is_continued = False
    for line in text.split("\n"):
        is_quoted = line.startswith(">")
        # A quoted line must begin its own line, or it would not be known as quoted later.
        if is_continued and is_quoted:
            pieces.append("\n")
        begins_signature = line == "-- "
        is_continued = line.endswith(" ") and not begins_signature and not is_quoted
        line = line.removeprefix(" ")  # the format pads some lines with a leading space
        if is_continued:
            pieces.append(line.removesuffix(" ") if drops_space else line)
        else:
            pieces.append(line + "\n")
    return "".join(pieces)


def _is_quoted(line: str) -> bool:
    return line.lstrip(" ").startswith(">")


def _above_unmarked_quotation(lines: list[str]) -> list[str]:
    """Return the lines above an earlier mail that is appended without ">" before its lines.

    Such a mail begins with its headers ("From:", "Sent:", ...) or with "On ... wrote:". If its
    lines do have ">", the sender may answer between them, so only the headers are dropped.
    """
    own_lines: list[str] = []
    index = 0
    while index < len(lines):
        line = lines[index]
        if _begins_headers(lines, index):
            _drop_trailing_divider(own_lines)
            index = _index_after_headers(lines, index)
            if _is_quotation_next(lines, index):
                continue
            break  # all the rest is the earlier mail
        # With nothing above "On ... wrote:", the sender's own text must be below, so all is kept.
        is_introduction = _ENGLISH_INTRODUCTION.fullmatch(line) and any(map(str.strip, own_lines))
        if is_introduction and not _is_quotation_next(lines, index + 1):
            break
        own_lines.append(line)
        index += 1
    return own_lines


def _drop_trailing_divider(own_lines: list[str]) -> None:
    """Drop blank lines, and dividers like "-----Original Message-----", from the list's end.

    They stand above a quoted mail's headers, and belong to that mail.
    """
    while own_lines and (not own_lines[-1].strip() or _DIVIDER.fullmatch(own_lines[-1])):
        own_lines.pop()


def _index_after_headers(lines: list[str], index: int) -> int:
    """Skip the headers that begin at `index`. They end at the first blank or quoted line."""
    while index < len(lines) and lines[index].strip() and not _is_quoted(lines[index]):
        index += 1
    return index


def _begins_headers(lines: list[str], index: int) -> bool:
    """Tell whether an earlier mail's headers, like "From:", "Sent:" and "To:", begin here."""
    if _HEADERS_ON_ONE_LINE.match(lines[index]):
        return True
    if not _HEADER.match(lines[index]):
        return False
    headers = list(filter(_HEADER.match, lines[index : index + _LINES_TO_SEARCH]))
    if len(headers) < _LEAST_HEADERS or not any(map(_FROM_HEADER.match, headers)):
        return False
    has_address_or_subject = any(map(_ADDRESS_OR_SUBJECT.search, headers))
    # Below a line like "--- Forwarded Message ---", Thunderbird and Mutt put other headers first.
    if not _FROM_HEADER.match(lines[index]):
        return has_address_or_subject and bool(_TITLED_DIVIDER.fullmatch(_text_above(lines, index)))
    # Ordinary text, like an itinerary, may have "From:" and "To:" too. So require a divider like
    # "-----Original Message-----" above the headers, or an address or "Subject:" among them.
    is_below_divider = index > 0 and bool(_DIVIDER.fullmatch(lines[index - 1]))
    return is_below_divider or has_address_or_subject


def _text_above(lines: list[str], index: int) -> str:
    """Return the nearest line above this one that has any text, or "" if there is none."""
    above = (lines[number] for number in reversed(range(index)))
    return next(filter(str.strip, above), "")


def _is_quotation_next(lines: list[str], index: int) -> bool:
    """Tell whether the first line with any text, from this one on, is quoted."""
    while index < len(lines) and not lines[index].strip():
        index += 1
    return index < len(lines) and _is_quoted(lines[index])


def _drop_introduction(own_lines: list[str]) -> None:
    """Drop a last line like "On 1 June 2020, Ann <ann@example.org> wrote:", wrapped or not."""
    while own_lines and not own_lines[-1]:
        own_lines.pop()
    if not own_lines or not own_lines[-1].endswith((":", "：")):
        return
    last_line = own_lines[-1]
    line_before = own_lines[-2] if len(own_lines) > 1 else ""
    # An introduction begins with its date. If only the line before has one, it takes two lines.
    is_date_on_line_before = bool(_DATE.search(line_before)) and not _DATE.search(last_line)
    line_before_ends_sentence = line_before.endswith((".", "!", "?"))
    is_wrapped = is_date_on_line_before and not line_before_ends_sentence
    line_count = 2 if is_wrapped else 1
    # Other sentences end in a colon too, so require an address, a time or a verb like "wrote".
    introduction = " ".join(own_lines[-line_count:])
    if len(introduction) <= _LONGEST_INTRODUCTION and _INTRODUCES.search(introduction):
        del own_lines[-line_count:]
