"""Nested text is read by a path, and a refusal gives a path that reaches all of it."""

import json
import re
import shlex
import uuid
from pathlib import Path

import pytest

from steadygpt import UserError
from tests.helpers import PARTS, corpus_of, peer, text_of, write_jsonl

PREPARE = "prepare", "--config", "configs/gpt_small.yaml", "--data.context_length", 8, "--json"


def said(talk, turn):
    return f"In talk {talk} at turn {turn} the baker, Zoë, weighed the flour and lit the oven."


TALKS = [[said(talk, turn) for turn in range(4)] for talk in range(30)]
MESSAGES = [message for talk in TALKS for message in talk]


def tokens_of(documents):
    """Those of plain records, each of which has these texts with blank lines between them."""
    plain = write_jsonl("plain.jsonl", ["\n\n".join(texts) for texts in documents])
    return corpus_of(plain).card.tokens_sha256


def saved(name, value, **options):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".jsonl"):
        text = "".join(json.dumps(record) + "\n" for record in value)
    else:
        text = json.dumps(value, **options)
    Path(name).write_text(text)
    return name


def advice_in(message):
    return shlex.split(re.search("add --data.text_field (.*)", message)[1])[0]


def advice_for(path, **settings):
    with pytest.raises(UserError) as refusal:
        corpus_of(path, **settings)
    return advice_in(str(refusal.value))


def tweets(name="tweets.js"):
    source = '<a href="https://example.org/download/phone" rel="nofollow">Posted by phone</a>' * 2
    records = [
        {"tweet": {"created_at": f"Tue Mar 01 00:{n:02}:00 +0000 2021", "source": source}}
        for n in range(len(MESSAGES))
    ]
    for record, message in zip(records, MESSAGES, strict=True):
        record["tweet"] |= {"entities": {"hashtags": [{"text": "oven"}]}, "full_text": message}
    Path(name).write_text(f"window.YTD.tweets.part0 = {json.dumps(records, indent=2)}")
    return name


def chatgpt():
    def conversation(number, talk):
        mapping = {"client-created-root": {"message": None, "children": []}}
        for turn, message in enumerate(talk):
            parts = [{"content_type": "image_asset_pointer"}, message] if turn == 2 else [message]
            content = {"content_type": "text", "parts": parts}
            node = {"message": {"author": {"role": "user"}, "content": content}, "children": []}
            mapping[str(uuid.UUID(int=10 * number + turn))] = node
        return {"title": f"On bread {number}", "mapping": mapping}

    return saved("conversations.json", [conversation(*each) for each in enumerate(TALKS)])


def claude(lacks_some_text=False):
    def message(turn, text):
        copy = "" if lacks_some_text and turn == 3 else text
        return {"text": copy, "content": [{"type": "text", "text": text}], "sender": "human"}

    records = [
        {"name": "On bread", "chat_messages": [message(*each) for each in enumerate(talk)]}
        for talk in TALKS
    ]
    return saved("conversations.json", records)


def telegram_chat():
    messages = [{"id": 0, "type": "service", "action": "create_group", "text": ""}]
    for number, text in enumerate(MESSAGES):
        before, bold, after = text.partition("baker")
        entities = [{"type": "plain", "text": piece} for piece in (before, bold, after)]
        formatted = [before, {"type": "bold", "text": bold}, after] if number % 3 else text
        messages.append({"from": "Ann Lee", "text": formatted, "text_entities": entities})
    return {"name": "The bakers", "type": "private_group", "messages": messages}


def thread(talk):
    """The first message has two replies, and the first of those has another."""
    first, reply, deeper, last = ({"text": text, "replies": []} for text in talk)
    return first | {"replies": [reply | {"replies": [deeper]}, last]}


def forum(talk):
    post, *comments = talk
    replies = ""
    for comment in reversed(comments):
        replies = {"data": {"children": [{"data": {"body": comment, "replies": replies}}]}}
    return {"selftext": post, "comments": replies}


ONE_EACH = [[message] for message in MESSAGES]
EXPORTS = {
    "tweets": (tweets, "tweet.full_text", ONE_EACH),
    "chatgpt": (chatgpt, "mapping.*.message.content.parts", TALKS),
    "claude": (claude, "chat_messages[].text", TALKS),
    "claude with blocks": (lambda: claude(True), "chat_messages[].content[].text", TALKS),
    "telegram": (lambda: saved("a.json", telegram_chat(), indent=1), "messages[].text", [MESSAGES]),
    "telegram in a line": (lambda: saved("a.json", telegram_chat()), "messages[].text", [MESSAGES]),
    "telegram as a row": (
        lambda: saved("a.json", [telegram_chat()]),
        "messages[].text",
        [MESSAGES],
    ),
    "all of telegram": (
        lambda: saved("a.json", {"chats": {"list": [telegram_chat()]}}, indent=1),
        "chats.list[].messages[].text",
        [MESSAGES],
    ),
    "replies": (lambda: saved("a.jsonl", map(thread, TALKS)), "tree(@, &replies)[].text", TALKS),
    "forum": (
        lambda: saved("a.jsonl", map(forum, TALKS)),
        "[selftext, tree(comments.data.children[].data, &replies.data.children[].data)[].body]",
        TALKS,
    ),
    "comments beside a text": (
        lambda: saved(
            "a.jsonl", ({"text": a, "comments": [{"body": b} for b in more]} for a, *more in TALKS)
        ),
        "[text, comments[].body]",
        TALKS,
    ),
    "questions and answers": (
        lambda: saved(
            "a.jsonl", ({"turns": [{"q": a, "a": b}, {"q": c, "a": d}]} for a, b, c, d in TALKS)
        ),
        "turns[].[q, a]",
        TALKS,
    ),
    "one comment": (
        lambda: saved(
            "a.jsonl", ({"text": "\n\n".join(t[:3]), "more": [{"body": t[3]}]} for t in TALKS)
        ),
        "[text, more[].body]",
        TALKS,
    ),
    "odd names": (
        lambda: saved("a.jsonl", ({"der Beitrag": {"a.b": text}} for text in MESSAGES)),
        '"der Beitrag"."a.b"',
        ONE_EACH,
    ),
    "lists of turns": (
        lambda: saved("a.json", [[{"said": text} for text in talk] for talk in TALKS]),
        "[].said",
        TALKS,
    ),
    "paragraphs": (lambda: saved("a.jsonl", ({"parts": talk} for talk in TALKS)), "parts", TALKS),
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_the_refusal_gives_a_path_that_reaches_all_the_text(kind):
    write, path, documents = EXPORTS[kind]
    name = write()
    assert advice_for(name) == path
    assert corpus_of(name, text_field=path).card.tokens_sha256 == tokens_of(documents)


@pytest.mark.parametrize("wrong", ["tweet", "full_text", "tweet.text", "[].tweet.full_text", "a b"])
def test_a_path_that_reaches_no_text_gets_the_same_advice(wrong):
    assert advice_for(tweets(), text_field=wrong) == "tweet.full_text"
    lines = saved("a.jsonl", ({"tweet": {"full_text": text}} for text in MESSAGES))
    assert advice_for(lines, text_field=wrong) == "tweet.full_text"


def test_the_advice_can_be_typed_and_the_field_alone_can_be_stated(steady):
    prepare = *PREPARE, "--data.path", saved("a.jsonl", map(thread, TALKS))
    refusal = steady(*prepare).refused("state it: --data.text_field text")
    for field, documents in ((advice_in(refusal.err), TALKS), ("text", [t[:1] for t in TALKS])):
        result = steady(*prepare, "--data.tokenizer=bytes", "--data.text_field", field)
        assert tokens_of(documents) in result.ok().out


def test_replies_that_begin_late_and_go_deeper_later_are_all_reached():
    deep = {"text": said(0, 0), "replies": []}
    for turn in range(1, 30):
        deep = {"text": said(0, turn), "replies": [deep]}
    lone = [{"text": said(talk, 9), "replies": []} for talk in range(1, 400)]
    name = saved("a.jsonl", [*lone[:150], thread(TALKS[1]), *lone[150:], deep])
    corpus = corpus_of(name, text_field=advice_for(name))
    assert "".join(text_of(corpus, part) for part in PARTS).count("In talk") == 399 + 4 + 30


def test_nested_columns_of_parquet():
    pyarrow, parquet = peer("pyarrow"), peer("pyarrow.parquet")
    rows = [{"text": first, "replies": [{"text": t} for t in more]} for first, *more in TALKS]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    corpus = corpus_of("a.parquet", text_field=advice_for("a.parquet"))
    assert corpus.card.tokens_sha256 == tokens_of(TALKS)


@pytest.mark.parametrize("field", ["post.body", "post body", "post-body", "body[0]", "1"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_fields_own_name_comes_before_a_path(name, field):
    if name == "a.csv":
        Path(name).write_text(f"id,{field}\n" + "".join(f'7,"{text}"\n' for text in MESSAGES))
    else:
        saved(name, ({field: text, "post": {"body": "Some other words."}} for text in MESSAGES))
    assert corpus_of(name, text_field=field).card.tokens_sha256 == tokens_of(ONE_EACH)


def test_metadata_and_copies_of_the_text_stop_nothing():
    def record(text):
        sentences = [{"text": piece} for piece in text.split(",")]
        return {"text": text, "sentences": sentences, "meta": {"licence": "For any use"}}

    corpus = corpus_of(saved("a.jsonl", map(record, MESSAGES)))
    assert corpus.card.tokens_sha256 == tokens_of(ONE_EACH)
    assert not [note for note in corpus.card.warnings() if "alone" in note]


def test_a_path_can_select_and_can_end_at_the_items_of_a_list():
    corpus = corpus_of(chatgpt(), text_field="mapping.*.message.content.parts[]")
    assert corpus.card.tokens_sha256 == tokens_of(TALKS)
    assert "objects without text, which are left out" in corpus.card.warnings()[0]
    records = [{"turns": [{"by": n, "said": t} for n, t in enumerate(talk)]} for talk in TALKS]
    corpus = corpus_of(saved("a.jsonl", records), text_field="turns[?by==`1`].said")
    assert corpus.card.tokens_sha256 == tokens_of(talk[1:2] for talk in TALKS)


@pytest.mark.parametrize("path", ["tree(@, &@)[].text", "join(' ', text)", "nothing(text)"])
def test_a_path_that_fails_is_named(path):
    with pytest.raises(UserError, match=r"a\.jsonl.*the path .* fails here"):
        corpus_of(saved("a.jsonl", map(thread, TALKS)), text_field=path)


def test_the_advice_does_not_mix_a_test_set_into_training():
    sets = {"train": MESSAGES[:60], "test": MESSAGES[60:]}
    wrapped = {name: [{"text": text} for text in texts] for name, texts in sets.items()}
    assert advice_for(saved("a.json", wrapped, indent=1)) == "train[].text"


def test_an_exports_folder_gives_the_advice_and_then_its_text():
    saved("export/account.json", {"name": "Ann Lee", "about": "A baker by trade"}, indent=1)
    saved("export/result.json", telegram_chat(), indent=1)
    with pytest.raises(UserError, match=re.escape("--data.text_field 'messages[].text'")):
        corpus_of("export")
    card = corpus_of("export", text_field="messages[].text").card
    assert card.tokens_sha256 == tokens_of([MESSAGES])
    assert sum(card.sources[0].skipped_files.values()) == 1


def test_a_program_stays_text_and_a_cut_export_is_refused():
    program = 'const sizes = [{"width": 1}];\n' + "console.log(sizes);\n" * 30
    Path("a.js").write_text(program)
    assert program.startswith(text_of(corpus_of("a.js"), "train"))
    whole = Path(tweets()).read_text()
    assert whole.startswith(text_of(corpus_of("tweets.js", format="text"), "train")[:200])
    Path("tweets.js").write_text(whole[:-300])
    with pytest.raises(UserError, match="damaged"):
        corpus_of("tweets.js", text_field="tweet.full_text")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("field", ["text", "body"])
@pytest.mark.parametrize("position", [0, 7, 110])
def test_the_advice_for_a_record_without_the_field_drops_and_counts_it(
    steady, name, field, position
):
    records = [{field: message} for message in MESSAGES]
    records.insert(position, {"size": 3})
    assert advice_for(saved(name, records)) == field
    arguments = "--data.path", name, "--data.text_field", field, "--data.tokenizer=bytes"
    card = steady(*PREPARE, *arguments).json()
    assert card["tokens_sha256"] == tokens_of([message] for message in MESSAGES)
    assert card["sources"][0]["dropped_documents"] == {"empty": 1}
    assert f"records without the field '{field}' are dropped" in card["sources"][0]["notes"][0]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_stated_field_may_come_late_but_must_come(name):
    saved(name, [{"size": 3}] * 150 + [{"body": message} for message in MESSAGES])
    assert corpus_of(name, text_field="body").card.sources[0].dropped_documents == {"empty": 150}
    with pytest.raises(UserError, match="no field 'bdoy'"):
        corpus_of(name, text_field="bdoy")


@pytest.mark.parametrize(
    ("spoil", "notice"),
    [
        ("<p>{}</p>".format, "read with its markup"),
        (lambda text: text.encode().decode("latin-1"), "misread before it was saved"),
        (lambda text: f"“{text}".encode().decode("cp1252"), "misread before it was saved"),
    ],
)
def test_markup_or_garbling_in_many_texts_gets_a_notice_and_stays(spoil, notice):
    texts = [spoil(message) for message in MESSAGES]
    nested = saved("a.json", {"posts": [{"content": text} for text in texts]})
    corpus = corpus_of(nested, text_field="posts[].content")
    assert texts[0] in text_of(corpus, "train")
    assert notice in str(corpus.card.warnings())
    assert notice in str(corpus_of(write_jsonl("many.jsonl", texts)).card.warnings())
    few = write_jsonl("few.jsonl", texts[:2] + MESSAGES)
    assert notice not in str(corpus_of(few).card.warnings())
