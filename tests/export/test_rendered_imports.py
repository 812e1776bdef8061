"""An imported line is all there in its record, or has none and says why."""

import json

import pytest
from tokenizers import Tokenizer

import tokentape
from tests.support import toy_tokenizer, vocabularies
from tests.support.data_sets import ASKED, CALL, TIDE, TOOLS, as_text, exported, result, said, write
from tests.support.exports import index_of, rows_of
from tests.support.toy import user
from tokentape.cli.output import CommandError
from tokentape.model.messages import text_of
from tokentape.tokenization.templates.catalog import Tokenizers

TOY = toy_tokenizer.TEMPLATE
SUM = user("Two and two?")
CALLING = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'


@pytest.fixture
def rendered(sqlite_store, tmp_path):
    """Returns a line's text and its trained text."""

    def render(row, folder, *options):
        sqlite_store.command("import", write(tmp_path / "in.jsonl", row))
        (found,) = exported(sqlite_store, "trl-sft", f"--tokenizer={folder}", *options)
        pieces = Tokenizers(folder).find(None, None).vocabulary.pieces
        lists = found["input_ids"], [token for token in found["labels"] if token != -100]
        return [b"".join(pieces(ids)).decode() for ids in lists]

    return render


def test_the_developers_words_are_system_text_where_a_template_lacks_the_role(rendered):
    opening = [{"role": role, "content": f"From the {role}."} for role in ("system", "developer")]

    text, trained = rendered({"messages": [*opening, SUM, said("4")]}, vocabularies.folder("qwen3"))

    assert text.startswith("<|im_start|>system\nFrom the system.\n\nFrom the developer.<|im_end|>")
    assert trained == "4<|im_end|>"


def test_the_older_function_fields_are_trained(rendered):
    messages = [
        ASKED,
        {"role": "assistant", "function_call": CALL["function"]},
        {"role": "function", "name": "tide", "content": "12:10"},
        said("Noon."),
    ]

    text, trained = rendered(
        {"messages": messages, "functions": [TIDE]}, vocabularies.folder("qwen3")
    )

    assert "The tide in a port" in text and "<tool_response>\n12:10\n</tool_response>" in text
    assert trained == f"{CALLING}Noon.<|im_end|>"


def test_tools_as_text_are_in_the_prompt(rendered):
    row = {"messages": [ASKED, said(None, tool_calls=[CALL])]} | as_text({"tools": TOOLS})

    text, trained = rendered(row, vocabularies.folder("qwen3"))

    assert "The tide in a port" in text and trained == CALLING


def test_a_masked_turn_and_parts_with_a_value(rendered):
    four = said([{"type": "text", "value": "Four."}])
    messages = [SUM, said("Five.", step_loss_mask=0), user("Try again."), four]

    text, trained = rendered({"messages": messages}, vocabularies.folder("qwen3"))

    assert "Five." in text and trained == "Four.<|im_end|>"


@pytest.mark.parametrize("opener", ["<think>\n", ""])
def test_reasoning_in_the_text_is_one_think_block(rendered, opener):
    messages = [SUM, said(f"{opener}Add them.\n</think>\n\nFour.")]

    text, trained = rendered({"messages": messages}, vocabularies.folder("qwen3.5"))

    assert text.endswith("assistant\n<think>\nAdd them.\n</think>\n\nFour.<|im_end|>")
    assert trained == "Add them.\n</think>\n\nFour.<|im_end|>"


@pytest.mark.parametrize("inline", ["Add them.", ""])
def test_reasoning_in_the_text_and_in_its_field_is_trained_once(rendered, inline):
    reply = said(f"<think>\n{inline}\n</think>\n\nFour.", reasoning_content="Add them.")

    _, trained = rendered({"messages": [SUM, reply]}, vocabularies.folder("qwen3"))

    assert trained == "<think>\nAdd them.\n</think>\n\nFour.<|im_end|>"


def test_empty_arguments_are_trained_as_an_empty_object(rendered):
    call = CALL | {"function": {"name": "tide", "arguments": ""}}

    _, trained = rendered(
        {"messages": [ASKED, said(None, tool_calls=[call])]}, vocabularies.folder("qwen3")
    )

    assert trained == CALLING.replace('{"port": "Brest"}', "{}")


@pytest.mark.parametrize(
    ("thinks", "opening"), [("true", "<think></think>"), ("false", "</think>")]
)
def test_a_reply_without_reasoning_follows_the_prompt_that_deepseek_is_given(
    rendered, thinks, opening
):
    messages, end = [SUM, said("x"), SUM, said("y")], "<｜end▁of▁sentence｜>"
    mode = f'--chat-template-kwargs={{"thinking": {thinks}}}'

    text, trained = rendered({"messages": messages}, vocabularies.folder("deepseek-v4"), mode)

    closing = "</think>" if thinks == "true" else ""
    assert text.count(f">{opening}") == 2 and trained == f"{closing}x{end}{closing}y{end}"


def test_it_stays_in_the_text_where_a_template_has_no_place_for_it(rendered):
    reply, template = "<think>Add them.</think> Four.", vocabularies.template("qwen2_5")

    _, trained = rendered(
        {"messages": [SUM, said(reply)]},
        vocabularies.folder("qwen3"),
        f"--chat-template={template}",
    )

    assert trained == f"{reply}<|im_end|>"


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (said("Four."), "Four.<|user|>"),
        (said("", tool_calls=[CALL]), "</tool_call><|observation|>"),
    ],
)
def test_glm_learns_the_next_roles_tag_as_its_stop(rendered, tmp_path, reply, ending):
    folder = toy_tokenizer.save(tmp_path / "glm", vocabularies.template("glm4moe"))
    backend = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    backend.add_special_tokens([f"<|{r}|>" for r in ("system", "user", "assistant", "observation")])
    backend.save(file)

    text, trained = rendered({"messages": [SUM, reply], "tools": TOOLS}, folder)

    assert text.endswith(ending) and trained.endswith(ending)


def without(part):
    assert part in TOY
    return TOY.replace(part, "")


TWO_CALLS = said("", tool_calls=[CALL, CALL | {"id": "c2"}])
BROKEN = CALL | {"function": {"name": "tide", "arguments": "Brest"}}
NO_SYSTEM = TOY.replace("{{ m.content }}", "{{ m.content if m.role != 'system' else '' }}")
FAULTS = [
    (NO_SYSTEM, [{"role": "system", "content": "x"}, SUM, said("x")], "text of system message 1"),
    (TOY.replace("m.content }}", "m.content[:5] }}"), [SUM, said("x")], "text of user message 1"),
    (TOY, [SUM, said("x", reasoning="a", thinking="b")], "the reasoning of assistant message 1"),
    (TOY.replace("or []", "or [] if not ns"), [SUM, TWO_CALLS], "a tool call of assistant"),
    (
        TOY.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
        [SUM, TWO_CALLS],
        "a tool call",
    ),
    (without("{{ call.function.arguments | tojson }}"), [SUM, TWO_CALLS], "tool arguments of"),
    (TOY, [SUM, said("", tool_calls=[BROKEN]), result("x"), said("x")], "tool arguments of"),
    (TOY, [SUM, said("x"), SUM, said("x<e>y")], "assistant message 2 holds the stop token <e>"),
    (TOY, [SUM, said("<think>Two and")], "think block of assistant message 1 is never closed"),
    (TOY, [SUM, said("<think>a</think>x", reasoning="b")], "reasoning both in the text of"),
    (without("<e>"), [SUM, said("x")], "ends assistant message 1 with no stop token"),
    (TOY.replace("<e>", "<|end|>"), [SUM, said("x")], "is no token of this vocabulary"),
    (TOY + "{{ raise_exception('No sums') }}", [SUM, said("x")], "TemplateError: No sums"),
]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return f"--tokenizer={toy_tokenizer.save(tmp_path_factory.mktemp('toy'))}"


@pytest.mark.parametrize(("template", "messages", "cause"), FAULTS, ids=[f[2] for f in FAULTS])
def test_with_a_tokenizer_what_a_template_loses_is_refused(
    sqlite_store, tmp_path, toy, template, messages, cause
):
    file = write(tmp_path / "in.jsonl", {"messages": messages})

    with pytest.raises(CommandError, match=f"in.jsonl: line 1: .*{cause}"):
        sqlite_store.command("import", file, toy, f"--chat-template={template}")


def test_a_tokenizer_that_comes_later_leaves_the_line_out_and_names_it(store, tmp_path, toy):
    good = {"messages": [SUM, said("x")]}
    rows = good | {"trajectory_id": "a"}, good | {"trajectory_id": "b", "tools": TOOLS}
    store.command("import", write(tmp_path / "in.jsonl", *rows))
    export = ("--format=trl-sft", "--cursor=c")
    store.export(*export)

    printed = store.command("export", tmp_path / "later", *export, toy)

    cause = "line 2 of in.jsonl: The chat template leaves out tool 1, or a part of it."
    (run,) = (tmp_path / "later").iterdir()
    assert [row["trajectory_id"] for row in rows_of(run)] == ["a"]
    assert [entry.get("build_error") for entry in index_of(run)] == [None, cause]
    assert "1 build_error" in printed and cause in printed and "--tokenizer" not in printed
    assert store.export(*export, toy) is None
    with_tools = f"--chat-template={{{{ tools | tojson }}}}{TOY}"
    assert [row["trajectory_id"] for row in rows_of(store.export(*export, toy, with_tools))] == [
        "b"
    ]


def test_a_refused_line_is_named_though_its_trajectory_has_another(sqlite_store, tmp_path, toy):
    good = {"messages": [SUM, said("x")], "trajectory_id": "a"}
    sqlite_store.command("import", write(tmp_path / "in.jsonl", good, good | {"tools": TOOLS}))

    run = sqlite_store.export("--format=trl-sft", toy)

    (entry,) = index_of(run)
    assert (entry["rows"], entry["left_out"]) == (1, {"build_error": 1})
    assert entry["build_error"].startswith("line 2 of in.jsonl: The chat template leaves out tool")
    with_tools = f"--chat-template={{{{ tools | tojson }}}}{TOY}"
    (entry,) = index_of(sqlite_store.export("--format=trl-sft", "--retokenize", toy, with_tools))
    assert (entry["rows"], entry["left_out"]) == (2, {})


def test_the_library_gives_a_refused_line_the_same_reason(tape, tmp_path):
    line = {"messages": [SUM, said("x")], "trajectory_id": "a", "tools": TOOLS}
    tape.post("/api/v1/import", json=line).raise_for_status()

    with tokentape.Client(tape.url) as client:
        rows = client.trajectory("a").to_rows(
            "trl-sft", tokenizer=toy_tokenizer.save(tmp_path / "toy")
        )

    assert (rows, rows.left_out) == ([], {"build_error": 1})


@pytest.mark.parametrize("kind", ["image_url", "input_image", "input_file", "video_url"])
def test_media_in_a_tools_result_do_not_become_text(sqlite_store, tmp_path, kind):
    part = {"type": kind, "url": "https://example.com/a"}
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": [part]}
    messages = [ASKED, said("", tool_calls=[CALL]), result, said("Noon.")]

    sqlite_store.command("import", write(tmp_path / "in.jsonl", {"messages": messages}))

    assert exported(sqlite_store, "openai")[0]["messages"][2]["content"] == [part]


@pytest.mark.parametrize("kind", ["video", "audio"])
def test_contents_as_json_text_are_read_beside_any_medium(sqlite_store, tmp_path, kind):
    asked, answered = [{"type": kind, kind: "a.x"}], [{"type": "text", "text": "A cat."}]
    messages = [user(json.dumps(asked)), said(json.dumps(answered))]

    sqlite_store.command("import", write(tmp_path / "in.jsonl", {"messages": messages}))

    (row,) = exported(sqlite_store, "openai")
    assert (row["messages"][0]["content"], text_of(row["messages"][1])) == (asked, "A cat.")


def test_lines_with_media_are_stored_with_a_tokenizer_too(sqlite_store, tmp_path, toy):
    address = "https://example.com/a.png"
    parts = [{"type": "image_url", "image_url": {"url": address}}, {"image_url": address}]
    parts += [{"type": "image", "url": address}, {"type": "input_image", "image_url": address}]
    rows = [{"messages": [user([part]), said("A port.", weight=1)]} for part in parts]

    sqlite_store.command("import", write(tmp_path / "in.jsonl", *rows), toy)

    assert [r["messages"] for r in exported(sqlite_store, "openai")] == [
        r["messages"] for r in rows
    ]
    assert exported(sqlite_store, "trl-sft", toy) == []


def test_an_empty_field_hides_no_reasoning(rendered, tmp_path):
    reply = said("x", reasoning="", reasoning_content="Hm")

    _, trained = rendered({"messages": [SUM, reply]}, toy_tokenizer.save(tmp_path / "toy"))

    assert trained == "<think>Hm</think>x<e>"


def test_reasoning_may_be_dropped_on_request(rendered, tmp_path):
    messages = [SUM, said("x", reasoning="Hm"), SUM, said("y", reasoning="So")]
    removal = '--chat-template-kwargs={"preserve_thinking": false}'

    _, trained = rendered({"messages": messages}, toy_tokenizer.save(tmp_path / "toy"), removal)

    assert trained == "x<e><think>So</think>y<e>"


def test_refused_lines_can_be_passed_over(sqlite_store, tmp_path, toy):
    good = {"messages": [SUM, said("x")], "source": "a"}
    file = write(tmp_path / "in.parquet", good | {"tools": TOOLS}, good, {"messages": [SUM]})

    printed = sqlite_store.command("import", file, toy, "--skip-invalid").splitlines()

    assert printed == [
        "Imported 1 call of 1 trajectory.",
        f"Passed over row 1 of {file}: The chat template leaves out tool 1, or a part of it.",
        f"Passed over row 3 of {file}: there is no assistant message to learn from.",
        "Not read: source (1 line).",
    ]
    with pytest.raises(CommandError, match="Loading '/nowhere' failed"):
        sqlite_store.command("import", file, "--tokenizer=/nowhere")
