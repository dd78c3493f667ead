"""A mail gives what its sender wrote."""

import gzip

import pytest

from tests.addons.documents.files import (
    FIRST,
    SECOND,
    documents_in,
    mail,
    mailbox,
    notices_of,
    write,
)

RUSSIAN = "Пекарь взвесил два мешка муки, а его сын пересчитал буханки.\n"


def own_text(text, **how):
    (document,) = documents_in(write("a.mbox", mailbox(mail(text, **how))))
    return document


@pytest.mark.parametrize(
    ("text", "how"),
    [
        (FIRST + "\n", {"cte": "base64"}),
        (FIRST * 3 + "\n", {"cte": "quoted-printable"}),
        (FIRST + "\n", {"cte": "8bit", "charset": "iso-8859-1"}),
        (RUSSIAN, {"cte": "8bit", "charset": "koi8-r"}),
        ("パン屋は小麦粉を量った。\n", {"cte": "7bit", "charset": "iso-2022-jp"}),
    ],
)
def test_each_mail_has_its_own_encoding(text, how):
    box = mailbox(mail(text, **how), mail(SECOND))
    assert documents_in(write("Inbox", box)) == [text, SECOND + "\n"]


@pytest.mark.parametrize(
    ("sound", "sloppy"), [(b"base64\n", b"Base64 \n"), (b"A header\n", b"A header\nthat goes on\n")]
)
def test_a_sloppy_header_does_not_leave_the_text_in_base64(sound, sloppy):
    box = mailbox(mail(FIRST, cte="base64")).replace(sound, sloppy)
    assert documents_in(write("a.mbox", box)) == [FIRST + "\n"]


def test_an_unknown_encoding_is_inferred():
    box = mailbox(mail(RUSSIAN * 3, cte="8bit", charset="cp1251")).replace(b"cp1251", b"x-none")
    assert documents_in(write("a.mbox", box)) == [RUSSIAN * 3]


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda box: box.replace(b"\n", b"\r\n"),
        lambda box: b"\xef\xbb\xbf" + box,
        lambda box: b"\n" + box,
        lambda box: box.decode().encode("utf-16"),
        lambda box: box.replace(b"ann@example.org Mon Jun  1 09:00:00 2020", b""),
        lambda box: box.replace(b":00 2020", b":00 +0000 2020"),
    ],
    ids=["gzip", "crlf", "bom", "blank", "utf-16", "thunderbird", "gmail"],
)
def test_a_mailbox_is_read_however_it_was_saved(save):
    box = mailbox(mail(FIRST, cte="8bit"), mail(SECOND))
    assert documents_in(write("a.txt", save(box))) == [FIRST + "\n", SECOND + "\n"]


def test_a_maildir_and_apples_files_are_mails():
    write("in/cur/1591002000.M1P2.host", bytes(mail(FIRST)))
    message = bytes(mail(SECOND))
    write("in/mail.emlx", b"%d\n%s<?xml version='1.0'?><plist/>" % (len(message), message))
    assert documents_in("in") == [FIRST + "\n", SECOND + "\n"]


def test_a_maildir_gives_only_mails_and_names_its_hidden_folders():
    write("in/cur/1.host", bytes(mail(FIRST)))
    write("in/.Sent/cur/2.host", bytes(mail(SECOND)))
    write("in/dovecot-uidlist", "3 V1591002000 N2\n1 :1.host\n")
    write("in/subscriptions", "Sent\n")
    assert documents_in("in") == [FIRST + "\n"]
    assert ".Sent: skipped, as a hidden folder of mail. To read one, name it" in notices_of("in")
    assert documents_in("in/.Sent") == [SECOND + "\n"]


def test_spaces_after_a_soft_line_break_split_no_word():
    text = f"{FIRST} {FIRST} {FIRST}\n"
    box = mailbox(mail(text, cte="quoted-printable"))
    assert b"=\n" in box
    assert documents_in(write("a.mbox", box.replace(b"=\n", b"= \t\n"))) == [text]


def test_attachments_and_other_forms_of_the_text_are_left_out():
    message = mail(FIRST)
    message.add_alternative("<p>The same in HTML</p>", subtype="html")
    message.add_attachment(bytes(999), maintype="image", subtype="png", disposition="inline")
    message.add_attachment(SECOND, disposition="inline")  # the text goes on below the picture
    message.add_attachment("An attached note", filename="note.txt")
    message.add_attachment(mail("An attached mail"))
    assert documents_in(write("a.eml", bytes(message))) == [f"{FIRST}\n\n{SECOND}\n"]


@pytest.mark.parametrize(
    "rest",
    [
        "On Mon, 1 Jun 2020 at 09:00, Bo <bo@example.org> wrote:\n> Rye?\n>\n>> Or oats?",
        "On Mon, 1 Jun 2020 at 09:00, Bo Miller <\nbo@example.org> wrote:\n\n> Rye?",
        "Am 01.06.20 um 09:00 schrieb Bo:\n> Roggen?",
        "On Monday, June 1, 2020, 9:00 AM, Bo <bo@example.org> wrote:\n\nRye?",
        "-----Original Message-----\nFrom: Bo\nSent: Monday\nTo: Ann\nSubject: Bread\n\nRye?",
        "________________\nVon: Bo\nGesendet: Montag\nAn: Ann\nBetreff: Brot\n\nRoggen?",
        "-------- Original message --------From: Bo <bo@example.org> Date: 6/1/20 Rye?",
        "---------- Forwarded message ---------\nFrom: Bo <bo@example.org>\nDate: x\nTo: A\n\nRye?",
        "Von: Bo\nGesendet: Montag\nAn: Ann\nBetreff: Brot\n\nRoggen?",
        "De : Bo\nEnvoyé : lundi\nÀ : Ann\nObjet : Pain\n\nSeigle ?",
        "-------- Forwarded Message --------\nSubject: \tBread\nDate: \tMon, 1 Jun 2020\n"
        "From: \tBo <bo@example.org>\nTo: \tAnn\n\n\n\nRye?",
        "----- Forwarded message from Bo Miller-Baker <bo.miller-baker@example.org> -----\n\n"
        "Date: Mon, 1 Jun 2020\nFrom: Bo <bo@example.org>\nTo: Ann\nSubject: Bread\n\nRye?",
        "begin 644 loaf.png\nM4G)Y92!B<F5A9\n`\nend",
        "-----BEGIN PGP SIGNATURE-----\n\niQEzBAEBCAAdFiEE\n-----END PGP SIGNATURE-----",
    ],
)
def test_a_quoted_mail_or_an_encoded_file_below_the_text_is_left_out(rest):
    assert own_text(f"{FIRST}\n\n{rest}\n") == FIRST + "\n"


def test_a_line_like_a_header_stays_above_a_quoted_mail():
    text = "PS: bring bread.\nFrom: Bo <bo@example.org>\nSent: Monday\nTo: Ann\n\nRye?\n"
    assert own_text(text) == "PS: bring bread.\n"


def test_a_mail_that_thunderbird_forwards_in_html_is_left_out():
    headers = {"Subject": "Bread", "Date": "Monday", "From": "bo@example.org", "To": "Ann"}
    rows = "".join(f"<tr><th>{name}: </th><td>{value}</td></tr>" for name, value in headers.items())
    html = f"<p>See this.</p><br>-------- Forwarded Message --------<table>{rows}</table>Rye?"
    assert own_text(html, subtype="html") == "See this.\n"


def test_answers_between_quotations_stay():
    text = f"Bo wrote:\n> Rye?\n{FIRST}\n\n> Oats?\n\nYou asked this too:\n> Salt?\n\n{SECOND}\n"
    assert own_text(text) == f"{FIRST}\n\nYou asked this too:\n\n{SECOND}\n"


@pytest.mark.parametrize(
    "text",
    [
        "Good morning.\n\nFrom the mill comes flour.\nNote: it is dear.\n",
        "Our trip:\n\nFrom: Oslo\nTo: Bergen\nDate: Monday\n\nBring bread.\n",
        "--- Our trip ---\nDate: Monday\nFrom: Oslo\nTo: Bergen\n\nBring bread.\n",
        "Try this:\n\n    if warm:\n        bake()\n\n- rye\n- oats\n\nThanks,\nAnn\n",
        "This is my plan.\n\nbegin 100 loaves at once\nand sell them.\n",
    ],
)
def test_the_senders_own_text_stays_whole(text):
    assert own_text(text) == text


def test_a_line_that_the_mailbox_escaped_is_no_quotation():
    assert own_text("Hello.\n\n>From the mill.\n") == "Hello.\n\nFrom the mill.\n"


def test_lines_that_were_wrapped_for_sending_are_joined():
    text = "> Rye or \n> oats?\nThe baker \nsays rye.\nAnn\n"
    assert own_text(text, params={"format": "flowed"}) == "The baker says rye.\nAnn\n"


def test_a_mail_in_html_loses_its_markup_and_its_quotation():
    html = (
        '<div>Rye &amp; oats.</div><div class="gmail_quote"><div>On 1 June, Bo wrote:<br></div>'
        '<blockquote class="gmail_quote"><p>Which?</p></blockquote><div>And salt.</div></div>'
    )
    assert own_text(html, subtype="html") == "Rye & oats.\n\nAnd salt.\n"
