import json
import os
import re

import pytest
from typer.testing import CliRunner

from tests.support.servers import run
from tests.support.toy import tool_call, user
from tests.viewer.conftest import WORDED
from tokentape.cli.main import app


@pytest.fixture
def options(store):
    return [f"--{name.replace('_', '-')}={value}" for name, value in store.items()]


@pytest.fixture
def tokentape(options):
    def invoke(*arguments):
        result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


def test_list_gives_the_newest_first_for_people_and_for_scripts(tape, tokentape):
    tape.chat([user("Go")], "/r/listed/t/oldest")
    tape.chat([user("Go")], "/r/listed/t/older", fail="No")
    tape.chat([user("Go")], "/r/listed/g/task/t/newest")
    tape.label("newest", reward=0.5, finished=True)

    _, *lines = tokentape("list", "--run=listed", "--limit=2").splitlines()
    rows = json.loads(tokentape("list", "--run=listed", "--json"))

    assert [" ".join(line.split()[:1] + line.split()[3:]) for line in lines] == [
        "newest listed task 0.5 1 1 9 4 finished",
        "older listed – – 1 0 0 0 open, 1 failed",
    ]
    assert [row["id"] for row in rows] == ["newest", "older", "oldest"]
    assert rows[0].items() >= (tape.api("/trajectories/newest") | {"loss_tokens": 4}).items()


def test_show_gives_the_conversation_the_tokens_and_the_split(tape, tokentape):
    reply = {"reasoning": "Hm", "tool_calls": [tool_call("c", '{"at": 1}')]}
    tape.chat([user("Go" + "\nmore" * 20)], "/t/shown", say={"content": "First"})
    tape.chat([user("Go" + "\nmore" * 20)], "/t/shown", say=reply)
    records = tape.records("shown")

    talk, tokens = tokentape("show", "shown"), tokentape("show", "shown", "--tokens")
    brief, whole = (
        json.loads(tokentape("show", "shown", "--json", *flags)) for flags in ([], ["--tokens"])
    )

    assert '  reasoning\n    │ Hm\n  tool call look\n    │ {"at": 1}\n' in talk
    assert re.search(r"2\. Earlier attempt, after message 1 .*\nassistant .*\n  │ First", talk)
    assert (talk.count("│ more"), tokentape("show", "shown", "--full").count("│ more")) == (11, 20)
    assert "reply  105:111  6 trained  mean logprob -0.953\n  │80│115│124│125│126│2\n" in tokens
    assert re.search(
        r"Split: retry.*\n  record 1 .* \[105\] │80.*\n  record 2 .* \[105\] │82", tokens
    )
    assert (tokens.count("prompt  0:105"), tokens.count("… 0:105 as in record 1")) == (1, 1)
    assert [branch["messages"][-1].get("content") for branch in brief["branches"]] == [
        None,
        "First",
    ]
    assert [record["loss_tokens"] for record in brief["records"]] == [
        sum(record["loss_mask"]) for record in records
    ]
    for shown, record in zip(whole["records"], records, strict=True):
        assert shown.items() >= record.items()


def test_show_spells_tokens_with_the_tokenizer(tape, tokentape, tokenizer):
    tape.chat([user("hello\x1b")], "/t/spelled", model=WORDED, say={"content": "é\n"})
    command = ["show", "spelled", "--tokens", "--tokenizer", tokenizer]

    (record,) = json.loads(tokentape(*command, "--json"))["records"]

    assert record["token_texts"] == ["<u>", "hello", "\x1b", "<a>", "", "é", "\n", "<e>"]
    assert tokentape(*command).splitlines()[-6:] == [
        "user  1:3",
        r"  │hello│\x1b",
        "scaffold  3:4",
        "  │<a>",
        "text  4:8  4 trained  mean logprob -1.000",
        r"  │◌│é│\n│<e>",
    ]


@pytest.mark.parametrize("arguments", [["list"], ["show", "evil"], ["show", "evil", "--json"]])
def test_captured_text_cannot_command_a_terminal(tape, options, arguments):
    text = "[red]:smile:\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e\ud800\nassistant"
    reply = {"content": text, "reasoning": text, "tool_calls": [tool_call(text, text, text)]}
    tape.chat([user(text)], "/r/[red]:smile:/t/evil", model=text, say=reply)
    tape.chat([user(text)], "/t/evil", fail=text)
    tape.label("evil", metadata={"note": [text.replace("\ud800", "")]})

    result = run(*arguments, *options, env=os.environ | {"FORCE_COLOR": "1"})

    plain = re.sub(r"\x1b\[[\d;]+m", "", result.stdout)
    assert "[red]:smile:" in plain, result.stderr
    assert plain.replace("\n", "").isprintable()
    assert "assistant" not in plain.splitlines()


def test_an_unknown_id_is_an_error_that_names_it(tape, options):
    result = run("show", "nobody", *options)

    assert (result.returncode, result.stdout) == (1, "")
    assert "no trajectory 'nobody'" in result.stderr
