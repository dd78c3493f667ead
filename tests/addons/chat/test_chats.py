import csv
import json
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from steadygpt import GPTModule, TextDataModule, load
from steadygpt.addons.chat.chat_examples import encode_chats
from steadygpt.addons.chat.chat_rows import read_chat
from steadygpt.addons.chat.chat_template import ready_for_chats
from steadygpt.addons.chat.chats import Chat
from tests.addons.export.test_transformers import from_hub
from tests.distributed.job import OVERLAYS, Job, largest_gap
from tests.helpers import STORY, corpus_of, peer, posix_only, tokenizer_named
from tests.support.run_state import curves, differences
from tests.support.tuning import CHATS, TALK, tuning, write_rows

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [(f'Say "{n}",\nplease; é.', f"It is {n}." * (1 + n % 3)) for n in range(12)]


def as_messages(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def scored_text(tokenizer, chat):
    (examples,) = encode_chats(tokenizer, [chat])
    return "".join(tokenizer.decode(ids[mask]) for ids, mask in examples)


@pytest.mark.parametrize("family", ["llama3", "smol"])
def test_ids_and_masks_are_those_of_apply_chat_template(bases, transformers, family):
    name = SMOL if family == "smol" else bases[family]
    ours = (from_hub(name) if family == "smol" else load(name)).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    chats = [TALK, *(json.loads(line)["messages"] for line in CHATS.read_text().splitlines())]
    encoded = encode_chats(ready_for_chats(ours), [Chat("", each) for each in chats])
    for messages, ((ids, mask),) in zip(chats, encoded, strict=True):
        assert ids.tolist() == theirs.apply_chat_template(messages).input_ids
        expected = np.zeros(len(ids), bool)
        for n in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
            before = theirs.apply_chat_template(messages[:n], add_generation_prompt=True)
            through = theirs.apply_chat_template(messages[: n + 1])
            expected[len(before.input_ids) : len(through.input_ids)] = True
        assert mask.tolist() == expected.tolist()


def test_the_plain_template_gives_transformers_own_mask(steady, tuned, transformers):
    steady("export", tuned("gpt2"), "--format", "hf", "--output", "out").ok()
    theirs = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
        TALK, return_assistant_tokens_mask=True
    )
    (((ids, mask),),) = encode_chats(load(tuned("gpt2")).tokenizer, [Chat("", TALK)])
    assert (ids.tolist(), mask.astype(int).tolist()) == (theirs.input_ids, theirs.assistant_masks)


def test_a_template_that_rewrites_earlier_turns_still_has_each_answer_scored(bases):
    tokenizer = ready_for_chats(load(bases["qwen2"]).tokenizer)
    first, last = (TALK[n]["content"] + "<|im_end|>\n" for n in (2, 4))
    assert scored_text(tokenizer, Chat("", TALK)) == f"(hm){first}(hm){last}"
    assert tokenizer.conventions.end_tokens == [2, 0]


@pytest.mark.parametrize("family", ["llama3", "gpt2"])
def test_a_prompts_own_answers_are_not_scored(bases, family):
    chat = read_chat("", {"prompt": TALK[:4], "completion": TALK[4:]})
    text = scored_text(ready_for_chats(load(bases[family]).tokenizer), chat)
    assert text.startswith(TALK[4]["content"]) and "steps" not in text


def write_table(name, rows, **options):
    with open(name, "w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return name


def test_every_form_in_every_format_gives_the_same_tokens():
    messages = [{"messages": as_messages(*pair)} for pair in PAIRS]
    shared = [
        {"id": 7, "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
        for q, a in PAIRS
    ]
    pairs = [{"prompt": q, "completion": a} for q, a in PAIRS]
    alpaca = [{"instruction": q, "input": "", "output": a} for q, a in PAIRS]
    listed = [{"prompt": m["messages"][:1], "completion": m["messages"][1:]} for m in messages]
    Path("array.json").write_text(json.dumps(alpaca, indent=2))
    table = peer("pyarrow").Table.from_pylist(messages)
    peer("pyarrow.parquet").write_table(table, "a.parquet")
    as_json = [{"id": 1, "messages": json.dumps(row["messages"])} for row in messages]
    files = [
        *(
            write_rows(f"{n}.jsonl", rows)
            for n, rows in enumerate((messages, pairs, listed, shared))
        ),
        write_table("faq.csv", [{"Question": q, "Answer": a} for q, a in PAIRS]),
        write_table(
            "replies.tsv", [{"prompt": q, "response": a} for q, a in PAIRS], delimiter="\t"
        ),
        *(write_rows("no_suffix", alpaca), "array.json", "a.parquet"),
        *(write_table("pairs.csv", pairs), write_table("json.csv", as_json)),
        write_table("excel.csv", alpaca, delimiter=";", encoding="utf-16"),
        write_table("pandas.tsv", messages, delimiter="\t"),
        write_table("typed.csv", [{"Prompt": q, "COMPLETION": a} for q, a in [*PAIRS, ("", "a")]]),
    ]
    cards = {name: corpus_of(name).card for name in files}
    assert {card.tokens_sha256 for card in cards.values()} == {cards["0.jsonl"].tokens_sha256}
    assert sum(amount.chats for amount in cards["0.jsonl"].parts.values()) == len(PAIRS)


def test_a_row_with_a_text_field_stays_text_unless_chats_are_asked_for():
    rows = [{"instruction": q, "input": "x", "output": a, "text": q + a} for q, a in PAIRS]
    card = corpus_of(write_rows("a.jsonl", rows)).card
    assert not card.has_examples and "set data.chats to true" in card.warnings()[0]
    corpus = corpus_of("a.jsonl", chats=True)
    assert "é.\n\nx<|im_end|>" in corpus.tokenizer.decode(corpus.tokens("train"))
    assert "no record is a chat: data.chats" in corpus_of(STORY, chats=True).card.warnings()[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": "hello"}, "not a list of messages"),
        ({"messages": [{"role": "user"}]}, "message 1 of 'messages' has no 'content'"),
        ({"messages": [{"who": "human", "value": "a"}]}, "has no 'role'"),
        ({"messages": [TALK[1], {"role": "bot", "content": "a"}]}, "the role 'bot'"),
        ({"messages": [TALK[1], {"role": "assistant", "content": {"a": 1}}]}, "not text"),
        ({"prompt": "a"}, "among chats"),
        ({"prompt": "a", "completion": "b", "persona": "c"}, "ignore_fields+ persona"),
        ({"prompt": "a", "completion": "b", "label": "spam"}, "ignore_fields+ label"),
        ({"messages": [TALK[1] | {"name": "Ann"}, TALK[2]]}, "ignore_fields+ name"),
        ({"messages": [TALK[1], TALK[2] | {"thinking": "hm"}]}, "chat_template plain"),
        ({"messages": [TALK[1], TALK[2] | {"weight": 0.5}]}, "'weight' is '0.5'"),
        ({"messages": TALK, "tools": [{"name": "a"}]}, "no place for 'tools'"),
        ({"messages": [{"role": "tool", "content": "a"}, *TALK]}, "No tools"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(project, bases, row, words):
    write_rows("a.jsonl", [*({"messages": as_messages(*pair)} for pair in PAIRS), row])
    result = project.fit(*tuning(bases["qwen2"], "--data.path=a.jsonl"))
    result.refused("a.jsonl, line 13: ", words)
    assert not project.run().exists()


def answers_in(batches, tokenizer):
    targets = np.concatenate([targets.flatten() for _, targets in batches])
    return tokenizer.decode(targets[targets >= 0])


def test_an_epoch_scores_each_answer_once_behind_its_own_prompt():
    write_rows("a.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])
    data = TextDataModule("a.jsonl", tokenizer="bytes", context_length=170, stride=9)
    corpus, loaders = data.corpus, (data.train_dataloader(), data.val_dataloader())
    batches = [[half.numpy() for half in batch] for loader in loaders for batch in loader]
    answers = answers_in(batches, corpus.tokenizer).split("<|im_end|>\n")
    assert sorted(answers) == sorted(["", *(answer for _, answer in PAIRS)])
    rows = [corpus.tokenizer.decode(row) for inputs, _ in batches for row in inputs]
    assert len(rows) == len(PAIRS)
    for question, answer in PAIRS:
        whole = f"user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"
        assert sum(whole in row for row in rows) == 1
    for inputs, targets in batches:
        is_scored = targets[:, :-1] >= 0
        assert (targets[:, :-1] == inputs[:, 1:])[is_scored].all()


def test_cut_chats_are_counted_and_the_remedy_keeps_them_whole(steady):
    rows = [{"prompt": "a" * n, "completion": "b" * 20} for n in (*range(1, 20), 30, 35, 90)]
    prepare = ["prepare", "--data.path", write_rows("a.jsonl", rows), "--data.tokenizer=bytes"]
    result = steady(*prepare, "--data.context_length=64", "--json")
    assert result.json()["sources"][0]["cut_chats"] == 3
    assert "3 of 22 chats are longer than 64 tokens" in result.err
    assert "raise data.context_length to 131." in result.err
    assert "longer" not in steady(*prepare, "--data.context_length=131").ok().err
    assert "of 160 tokens" in (fitted := steady(*prepare).ok()).out and not fitted.err
    steady(*prepare, "--data.context_length=16").refused("Raise data.context_length", "131")


def test_plain_documents_among_chats_are_scored_whole():
    Path("both").mkdir()
    write_rows("both/a.jsonl", [{"prompt": "q", "completion": "a"}])
    Path("both/b.txt").write_text(text := STORY.read_text()[:300])
    data = TextDataModule(str(STORY), val_path="both", tokenizer="bytes", context_length=32)
    scored = answers_in(data.val_dataloader(), data.corpus.tokenizer)
    assert sorted(scored) == sorted(f"a<|im_end|>\n{text[1:]}<|endoftext|>")


def test_changing_a_prompts_target_changes_no_gradient():
    data = TextDataModule(str(CHATS), tokenizer="bytes", context_length=160, batch_size=2)
    inputs, targets = next(iter(data.val_dataloader()))
    module = GPTModule(data.vocab_size, 160, n_layers=1, emb_dim=16)
    is_answer = targets >= 0
    assert 0.2 < is_answer.float().mean() < 0.7
    ours = torch.autograd.grad(module.loss((inputs, targets)), list(module.parameters()))
    for of_prompts in (inputs.roll(-1), torch.zeros_like(inputs)):
        each = torch.nn.functional.cross_entropy(
            module(inputs).mT, torch.where(is_answer, targets, of_prompts), reduction="none"
        )
        expected = torch.autograd.grad(each[is_answer].mean(), list(module.parameters()))
        torch.testing.assert_close(ours, expected)


def batches_of(size, accumulation):
    interval = f"--trainer.val_check_interval={4 * accumulation}"
    return (
        f"--data.batch_size={size}",
        f"--trainer.accumulate_grad_batches={accumulation}",
        interval,
    )


@pytest.mark.slow
@posix_only
def test_a_batch_of_eight_equals_two_four_times_and_two_ranks(project, bases, record_property):
    project.fit(*tuning(bases["llama3"], *batches_of(8, 1))).ok()
    project.fit(*tuning(bases["llama3"], *batches_of(2, 4))).ok()
    Job.fit(project, *OVERLAYS["ddp"], *tuning(bases["llama3"], *batches_of(2, 2))).ok()
    for other in (1, 2):
        for tag in ("train_loss", "grad_norm", "val_loss"):
            record_property(tag, gap := largest_gap(project.run(0), project.run(other), tag))
            assert gap < 2e-5


@pytest.mark.slow
def test_chats_mix_with_plain_text_and_resume_exactly(project, bases):
    flags = tuning(bases["llama3"], "--data.path", json.dumps([str(CHATS), str(STORY)]))
    flags += ["--data.weights=[1,1]", "--data.stride=50", "--data.shift_windows=true"]
    project.fit(*flags).ok()
    project.interrupt(3, *flags)
    project.fit(*flags, "--auto_resume").ok()
    assert differences(project.run(0), project.run(1)) == []
    chats, story = project.record()["val_by_source"]
    tokens = [chats["tokens"], story["tokens"] - 1]
    mean = np.average([chats["val_loss"], story["val_loss"]], weights=tokens)
    assert mean == pytest.approx(project.record()["best_val_loss"], rel=1e-6)


@pytest.mark.slow
def test_the_whole_way_from_text_to_chat(project, steady, monkeypatch):
    scratch = f"--data.path {STORY} --data.tokenizer bpe --data.bpe_vocab_size 400 "
    scratch += "--data.context_length 24 --model.emb_dim 48 --model.architecture modern"
    project.fit(*scratch.split()).ok()
    steady("chat", project.run(), "--prompt", "a").refused("no chat template", "finetune_chat.yaml")
    rows = [
        {"prompt": word, "completion": "Ahoy!"} for word in sorted({*STORY.read_text().split()})
    ]
    longer = "--data.context_length=48", "--trainer.max_steps=60"
    result = project.fit(*tuning(project.run(), "--data.path", write_rows("a", rows[::9]), *longer))
    assert "it gets a plain one" in result.ok().out and "\nChat " in result.out
    assert steady("chat", project.run(1), "--prompt=boat", "--temperature=0").ok().out == "Ahoy!\n"
    assert load(project.run(1)).network.shape.vocab_size == 402
    project.resume("--ckpt_path", project.run(1), "--trainer.max_steps=61").ok()
    assert load(project.run(1)).context_length == 48
    assert curves(project.run(1))["train_loss"][-1][1] < 0.5


def test_a_char_model_refuses_a_character_that_it_lacks_by_line(project):
    project.fit("--data.tokenizer=char", "--data.context_length=64").ok()
    write_rows("a.jsonl", [{"prompt": "a" * n, "completion": "a川"[n // 9]} for n in range(1, 10)])
    project.fit(*tuning(project.run(), "--data.path=a.jsonl")).refused("line 9", "'川'")


def test_a_budget_plans_windows_that_hold_the_chats(steady, bases):
    flags = f"--model.init_from {bases['gpt2']} --data.path {CHATS} --model.lora_rank 2"
    result = steady("fit", *flags.split(), "--budget=2e9").ok()
    assert "the longest chat fits" in result.out and "longer than" not in result.err


@pytest.mark.parametrize("seed", range(4))
def test_a_tenth_of_the_chats_is_held_out_however_long_one_is(steady, seed):
    rows = [{"prompt": f"Say {n}.", "completion": "Yes. " * (1 if n else 900)} for n in range(30)]
    data = f"--data.path={write_rows('rows.jsonl', rows)}", f"--data.split_seed={seed}"
    parts = steady("prepare", *data, "--data.tokenizer=bytes", "--json").json()["parts"]
    assert (parts["train"]["chats"], parts["val"]["chats"]) == (27, 3)


def test_a_long_chat_takes_memory_in_proportion_to_its_length():
    tokenizer = ready_for_chats(tokenizer_named("bytes"))

    def peak(exchanges):
        chat = Chat("", as_messages("Is it deep?", "Very.") * exchanges)
        tracemalloc.start()
        (((ids, is_scored),),) = encode_chats(tokenizer, [chat])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert tokenizer.decode(ids[is_scored]) == "Very.<|im_end|>\n" * exchanges
        return most

    assert peak(2000) < 12 * peak(200)


def test_rows_without_an_answer_are_counted_and_loose_messages_refused(steady):
    rows = [{"messages": as_messages(*pair)} for pair in PAIRS]
    rows += [{"messages": []}, {"messages": None}, {"messages": TALK[:2]}]
    (source,) = corpus_of(write_rows("a.jsonl", rows)).card.sources
    assert source.dropped_documents == {"no answer": 3}
    loose = write_rows("b.jsonl", [{"text": text, "role": "prompter"} for text, _ in PAIRS])
    steady("prepare", "--data.path", loose, "--data.chats=true").refused("one message")


def test_a_null_answer_is_an_empty_one(shown):
    turns = [("human", "Hi"), ("gpt", None), ("human", "Well?"), ("gpt", "Hello.")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    assert shown(row) == shown({"messages": as_messages("Hi", "") + as_messages("Well?", "Hello.")})


def test_a_prompt_that_is_a_transcript_is_read_as_its_turns(shown):
    row = {
        "prompt": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: I",
        "response": " see.",
    }
    turns = {"prompt": [*as_messages("a", "b"), {"role": "user", "content": "c"}]}
    assert shown(row) == shown(turns | {"completion": [{"role": "assistant", "content": "I see."}]})
    plain = {"prompt": "Human: is it a noun?", "response": " Yes."}
    assert shown(plain) == shown({"messages": as_messages(*plain.values())})


def test_one_message_names_every_unknown_field_and_its_remedy_works(steady):
    rows = [{"prompt": q, "completion": a, "mood": "x", "my rating": 2} for q, a in PAIRS]
    prepare = "prepare", "--data.path", write_rows("a.jsonl", rows), "--data.tokenizer=bytes"
    message = steady(*prepare).refused("'mood', 'my rating'").err
    steady(*prepare, *shlex.split(message.partition("leave it out with")[2])).ok()


@pytest.mark.slow
def test_validate_scores_every_chat_of_another_file_and_only_the_bytes_that_it_scores(
    project, steady, bases, own_cache
):
    short, long = as_messages("a", "Yes."), as_messages("Is it deep? " * 9, "Very, very deep.")
    write_rows("a.jsonl", [{"messages": as_messages("a" * n, "b")} for n in range(1, 12)])
    flags = "--data.path=a.jsonl", "--data.context_length=null"
    project.fit(*tuning(bases["llama3"], *flags)).ok()

    def score(chats, *more):
        file = write_rows("v.jsonl", [{"messages": each} for each in chats])
        return steady("validate", "--ckpt_path=last", "--data.val_path", file, "--json", *more)

    fitted = f"--data.context_length={project.record()['config']['data']['context_length']}"
    whole = score([short, long], "--data.context_length=256").json()
    assert score([short, long]).json() == pytest.approx(whole)
    cut = score([short, long], fitted)
    assert "have none left" in cut.err
    assert cut.json() == pytest.approx(score([short]).json()) != whole
    with_a_copy = [short, as_messages("aaa", "b")]
    assert "The model was trained on" in score(with_a_copy).ok().err
    steady("cache", "--clear").ok()
    assert "shares 1 document" in score(with_a_copy).ok().err
