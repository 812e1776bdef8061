import json
from functools import partial

import pytest

from tests.support import toy_tokenizer, week
from tests.support.conversations import call, result, says
from tests.support.draws import A, B, draw
from tests.support.exports import manifest_of, rows_of
from tests.support.toy import user
from tests.support.vocabularies import folder, tokenizer
from tests.support.week import add, everything_in, ticket
from tokentape.app.building import make_reader, note_build_options
from tokentape.app.settings import BuildSettings
from tokentape.cli.output import CommandError

NO_IDS = {"prompt_token_ids": None, "token_ids": None, "logprobs": None}


def student(*more):
    return ["--format=trl-sft", f"--tokenizer={folder('qwen3.5')}", *more]


def trained_text(row):
    return tokenizer("qwen3.5").decode([token for token in row["labels"] if token >= 0])


def with_objects(message):
    calls = [
        {"function": c["function"] | {"arguments": json.loads(c["function"]["arguments"])}}
        for c in message.get("tool_calls", [])
    ]
    return message | ({"tool_calls": calls} if calls else {})


def test_qwen3_traffic_becomes_what_transformers_renders_for_qwen35(sqlite_store):
    add(sqlite_store, made := ticket(0))
    stock, messages = tokenizer("qwen3.5"), made.messages
    # The class's own method and the template as it is shipped, without what `get_tokenizer` adds.
    template = (folder("qwen3.5") / "chat_template.jinja").read_text()
    render = partial(type(stock).apply_chat_template, stock, chat_template=template)

    run = sqlite_store.export(*student("--retokenize"))

    rows = rows_of(run)
    # The template drops reasoning once the user speaks again, so the first two replies are a row.
    for row, end in zip(rows, (5, 7), strict=True):
        chat = list(map(with_objects, messages[:end]))
        expected = render(chat, made.tools, return_dict=False)
        assert row["input_ids"] + stock.encode("\n") == expected
    assert [trained_text(row) for row in rows] == [
        "I should look it up.\n</think>\n\n<tool_call>\n<function=lookup>\n<parameter=query>\n"
        "refund\n</parameter>\n</function>\n</tool_call><|im_end|>"
        "It is open.\n</think>\n\nYour refund is being handled, says desk 0.<|im_end|>",
        "Be polite.\n</think>\n\nYou are welcome.<|im_end|>",
    ]
    assert manifest_of(run)["tokenizers"] == {"policy": [str(folder("qwen3.5"))]}


@pytest.mark.parametrize("more", [[], ["--retokenize"]])
def test_the_manifest_names_the_tokenizer_of_chats_without_a_model(sqlite_store, tmp_path, more):
    (chats := tmp_path / "chats.jsonl").write_text(
        json.dumps({"messages": [user("Hi"), says("Ho")]})
    )
    sqlite_store.command("import", chats)

    manifest = manifest_of(sqlite_store.export(*student(*more)))

    assert (manifest["models"], manifest["tokenizers"]) == ({}, {"": [str(folder("qwen3.5"))]})


def test_the_store_keeps_the_teachers_records(sqlite_store):
    add(sqlite_store, ticket(0))
    sqlite_store.export(*student("--retokenize"))

    run = sqlite_store.export()

    assert [row["attribution_failure"] for row in rows_of(run)] == [None, None]
    assert manifest_of(run)["tokenizers"] == {"policy": [str(folder("qwen3"))]}


def test_with_preserved_thinking_a_conversation_is_one_row(sqlite_store):
    add(sqlite_store, ticket(0))
    keeping = '--chat-template-kwargs={"preserve_thinking": true}'

    (row,) = rows_of(sqlite_store.export(*student("--retokenize", keeping)))

    assert trained_text(row).count("</think>") == 3


def test_a_history_is_cut_under_the_arguments_that_it_is_rendered_with(sqlite_store, tmp_path):
    add(sqlite_store, ticket(0))
    stock = (folder("qwen3.5") / "chat_template.jinja").read_text()
    switched = "preserve_thinking or ns.last_query_index < loop.index0"
    own = stock.replace("loop.index0 > ns.last_query_index", switched)
    (template := tmp_path / "own.jinja").write_text(own)
    # Any one of the history options stands for all of them.
    options = [f"--chat-template={template}", '--chat-template-kwargs={"clear_thinking": false}']

    (row,) = rows_of(sqlite_store.export(*student("--retokenize", *options)))

    assert trained_text(row).count("</think>") == 3


def test_a_reply_with_both_text_and_a_refusal_loses_no_later_reply(sqlite_store, tmp_path):
    refusing = says("Well. ") | {"refusal": "I cannot."}
    first = draw(*A, request={"messages": [user("Go")]}, reply=refusing)
    later = {"messages": [user("Go"), refusing, user("ok")]}
    sqlite_store.add("t", first, draw(*B, request=later, reply=says("Yes.")))
    toy = f"--tokenizer={toy_tokenizer.save(tmp_path / 'toy')}"

    (row,) = rows_of(sqlite_store.export("--format=trl-sft", toy, "--retokenize"))

    trained = [token for token in row["labels"] if token >= 0]
    assert toy_tokenizer.backend().decode(trained, False) == "Well. I cannot.<e>Yes.<e>"


def test_reasoning_that_the_teacher_left_in_its_text_is_the_students_reasoning(sqlite_store):
    reply = says("<think>\nHm.\n</think>\n\nYes.")
    request = {"messages": [user("Hi")], "chat_template": "{{ 'the teacher' }}"}
    sqlite_store.add("t", draw(*A, request=request, reply=reply))

    (row,) = rows_of(sqlite_store.export(*student("--retokenize")))

    assert trained_text(row) == "Hm.\n</think>\n\nYes.<|im_end|>"


@pytest.mark.parametrize(
    ("reply", "trained"),
    [
        (says("Hel", "Hm."), ["Hm.\n</think>\n\nHel"]),
        (says(None, "Hm, so"), []),
        (says("<think>\nHm, so"), []),
        (says("Hm, so"), []),
        (says("", "Hm.", call(2, "find", a=1)), []),
    ],
)
def test_no_end_is_made_up_for_a_reply_that_was_cut_short(sqlite_store, reply, trained):
    asked, first = [user("Hi")], says("", "Look.", call(1, "find"))
    later = {"messages": [*asked, first, result(1, "find", "None.")]}
    cut = {"request": later, "reply": reply, "generation": {"finish_reason": "length"}}
    sqlite_store.add("t", draw(*A, request={"messages": asked}, reply=first), draw(*B, **cut))

    run = sqlite_store.export(*student("--retokenize"))

    whole = "Look.\n</think>\n\n<tool_call>\n<function=find>\n</function>\n</tool_call><|im_end|>"
    assert "".join(map(trained_text, rows_of(run))) == "".join([whole, *trained])
    assert manifest_of(run)["left_out"] == ({} if trained else {"not_rendered": 1})


def test_what_the_students_template_leaves_out_has_no_row(sqlite_store):
    add(sqlite_store, ticket(0))
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    template += "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

    printed = sqlite_store.command(
        "export", sqlite_store.out, *student("--retokenize", f"--chat-template={template}")
    )

    assert "Wrote 0 rows" in printed and "1 not_rendered" in printed
    assert "The chat template leaves out" in printed


def test_retokenized_rows_are_cleaned_too(sqlite_store):
    add(sqlite_store, *(tickets := list(week.week(15))))
    cleaning = ["--sensitive=redact", f"--sensitive-pattern={week.ACCOUNT_PATTERN}"]

    plain, clean = (sqlite_store.export(*student("--retokenize", *o)) for o in ([], cleaning))

    assert len(week.leaked(tickets, everything_in(plain, "qwen3.5"))) == 10
    assert week.leaked(tickets, everything_in(clean, "qwen3.5")) == []
    assert len(rows_of(clean)) == len(rows_of(plain))


def test_without_it_a_tokenizer_that_does_not_match_is_warned_about(sqlite_store, capsys):
    add(sqlite_store, ticket(0))
    sqlite_store.export()

    sqlite_store.export("--format=trl-sft", f"--tokenizer={folder('qwen3')}")
    assert "--retokenize" not in capsys.readouterr().err
    run = sqlite_store.export(*student())

    assert "The rows of 'policy' keep the ids that were served" in capsys.readouterr().err
    assert manifest_of(run)["tokenizers"] == {"policy": [str(folder("qwen3"))]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--retokenize"], "needs --tokenizer"),
        (["--retokenize", "--tokenizer=x", "--format=verl"], "needs the ids that were sampled"),
        (["--retokenize", "--tokenizer=x", "--format=openai"], "renders no tokens"),
        (["--retokenize", "--tokenizer=./missing"], "There is no folder"),
    ],
)
def test_what_cannot_be_retokenized_is_refused(sqlite_store, options, cause):
    add(sqlite_store, ticket(0))

    with pytest.raises(CommandError, match=cause):
        sqlite_store.export(*options)


@pytest.mark.parametrize("own", [None, "qwen3.5"])
def test_it_does_not_matter_whether_the_server_or_the_export_built_a_record(sqlite_store, own):
    store, serving = sqlite_store, BuildSettings(tokenizer=[str(folder("qwen3"))])
    note_build_options(serving, store.database)
    server = make_reader(serving, store.database)
    for name in ("by the server", "by the export"):
        request = {"messages": [user("Hello there")]}
        store.add(name, draw(*A, request=request, reply=says("Hi"), generation=NO_IDS))
    server.read("by the server")

    first, second = rows_of(store.export(*([f"--tokenizer={folder(own)}"] if own else [])))

    assert first["token_ids"] == second["token_ids"]
    assert "Hello there" in tokenizer(own or "qwen3").decode(first["token_ids"])
    stored = server.read("by the export").records[0]
    assert "Hello there" in tokenizer("qwen3").decode(stored.token_ids)


def test_another_tokenizer_spoils_no_record_of_a_server_without_options(sqlite_store):
    add(sqlite_store, ticket(0), ticket(1))
    make_reader(BuildSettings(), sqlite_store.database).read("ticket-0")

    sqlite_store.export(*student())

    assert [row["attribution_failure"] for row in rows_of(sqlite_store.export())] == [None] * 4


def test_a_tokenizer_that_the_server_lacks_completes_its_records_quietly(sqlite_store, caplog):
    (made := ticket(0)).fields["base_model"] = str(sqlite_store.out / "elsewhere")
    add(sqlite_store, made)

    sqlite_store.export(f"--tokenizer={folder('qwen3')}")

    assert "elsewhere" not in caplog.text
    assert [row["attribution_failure"] for row in rows_of(sqlite_store.export())] == [None] * 2


def test_a_server_leaves_its_build_options_in_the_store(start_tape, upstream, sqlite_store):
    start_tape(upstream=upstream.url, tokenizer=[str(folder("qwen3"))])
    request = {"messages": [user("Hello there")]}
    sqlite_store.add("t", draw(*A, request=request, reply=says("Hi"), generation=NO_IDS))

    (row,) = rows_of(sqlite_store.export())

    assert "Hello there" in tokenizer("qwen3").decode(row["token_ids"])
