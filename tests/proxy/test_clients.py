import json

import pytest

from tests.support.toy import user

HELLO = [user("Hello")]
SESSION = "00000000-0000-4000-8000-000000000001"


@pytest.mark.parametrize(
    ("user_id", "expected"),
    [
        (json.dumps({"session_id": SESSION}), "client"),
        (f"user_abc123_account__session_{SESSION}", "client"),
        ("someone", "new"),
        (json.dumps({"session_id": "a/b"}), "new"),
        (json.dumps({"session_id": 7}), "new"),
    ],
)
def test_claude_codes_id_is_read_in_each_form_and_an_unknown_one_is_no_error(
    tape, user_id, expected
):
    body = {"model": "policy", "max_tokens": 9, "messages": HELLO, "metadata": {"user_id": user_id}}

    (exchange,) = tape.exchanges(tape.post("/v1/messages", json=body).raise_for_status())

    assert (exchange["grouped_by"], exchange["trajectory_id"] == SESSION) == (
        expected,
        expected == "client",
    )


def test_nested_opencode_sub_agents_join_the_first_session(tape):
    for own, parent in (("root", ""), ("child", "root"), ("grandchild", "child")):
        tape.chat(HELLO, headers={"x-opencode-session-id": own, "x-parent-session-id": parent})

    assert [exchange["thread"] for exchange in tape.exchanges("root")] == [
        None,
        "child",
        "grandchild",
    ]


def test_a_side_call_is_labelled_also_under_a_named_trajectory(tape):
    headers = {"x-claude-code-session-id": SESSION, "x-claude-code-request-class": "compaction"}

    tape.chat(HELLO, "/t/named", headers)

    assert tape.records("named")[0]["purpose"] == "compaction"


def test_an_opencode_task_with_an_attachment_and_no_tools_is_no_title(tape):
    parts = [{"type": "text", "text": text} for text in ("Sum it up.", "The file's text.")]

    tape.chat([user(parts)], headers={"x-opencode-session-id": "root"})

    assert tape.exchanges("root")[0]["purpose"] is None
