"""Every block and item that the SDKs' request types allow lets the conversation go on."""

import collections.abc
import json
from typing import Literal, Required, get_args, get_origin

import pytest
from anthropic.types import ContentBlockParam
from anthropic.types.beta import BetaContentBlockParam, BetaToolResultBlockParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from tests.support.messages import WEATHER_TOOL, request, text, tool_result, tool_use, turn
from tests.support.responses import PATCH_TOOL, call, result, said
from tests.support.toy import tool_call, user
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.messages import MESSAGES
from tokentape.protocols.responses import RESPONSES

PLAIN = {str: "x", int: 1, float: 1.0, bool: True, object: {}, type(None): None}
VARIED = ("content", "source", "output")
ASSISTANTS = ("thinking", "redacted_thinking", "tool_use", "server_tool_use", "mcp_tool_use")


def examples(kind):
    """Return the least values of a type: one for each kind of content that it can hold."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        needed = [key for key, hint in hints.items() if get_origin(hint) is Required]
        least = {key: examples(hints[key])[0] for key in needed}
        least |= {"type": examples(hints["type"])[0]} if "type" in hints else {}
        varied = [key for key in VARIED if key in hints]
        return [least, *(least | {key: each} for key in varied for each in examples(hints[key]))]
    if origin is Literal:
        return [arguments[0]]
    if origin is dict:
        return [{}]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[each] for each in examples(arguments[0])]
    if kind in PLAIN or not arguments:
        return [PLAIN.get(kind, "x")]
    return [each for argument in arguments for each in examples(argument)]


def distinct(*kinds):
    """The unions also hold the classes of replies, which repeat some of their members."""
    found = [each for kind in kinds for each in examples(kind) if isinstance(each, dict)]
    return list({json.dumps(each): each for each in found}.values())


def from_messages(*turns, **fields):
    return MESSAGES.translate(request(*turns, **fields), None)


def from_responses(*items, **fields):
    return RESPONSES.translate({"input": list(items)} | fields, None)


def contents(translation):
    return [(m["role"], m["content"]) for m in translation.chat_request["messages"]]


def tool_names(translation):
    return [tool["function"]["name"] for tool in translation.chat_request.get("tools", [])]


def refused(translate, values):
    found = set()
    for value in values:
        try:
            translate(value)
        except UntranslatableError as error:
            found.add((value["type"], str(error)))
    return found


def test_no_block_of_the_anthropic_sdk_is_refused():
    def translate(block):
        role = "assistant" if block["type"] in ASSISTANTS else "user"
        from_messages(user("Hi"), turn(role, block), user("Go on"))

    blocks = distinct(ContentBlockParam, BetaContentBlockParam, BetaToolResultBlockParam)

    assert {"document", "compaction", "web_fetch_tool_result"} < {b["type"] for b in blocks}
    assert refused(translate, blocks) == set()


def test_no_item_of_the_openai_sdk_is_refused_but_a_reference_to_nothing():
    items = distinct(ResponseInputItemParam)

    found = refused(lambda item: from_responses(user("Hi"), item), items)

    assert {"shell_call_output", "mcp_call", "compaction"} < {item["type"] for item in items}
    assert {kind for kind, _ in found} == {"item_reference"}


def test_a_hosted_search_inside_a_reply_becomes_a_call_and_its_result():
    page = {"type": "web_search_result", "url": "u", "encrypted_content": "gAAA"}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]}
    search = tool_use("s", "web_search") | {"type": "server_tool_use"}
    hidden = {"type": "redacted_thinking", "data": "gAAA"}

    translation = from_messages(
        user("Hi"), turn("assistant", hidden, search, found, "Noon."), user("Thanks")
    )

    shown = page | {"encrypted_content": "[Encrypted text cannot be shown to you here.]"}
    assert translation.chat_request["messages"][1:4] == [
        {"role": "assistant", "content": "", "tool_calls": [tool_call("s", name="web_search")]},
        {"role": "tool", "tool_call_id": "s", "content": json.dumps([shown])},
        {"role": "assistant", "content": "Noon."},
    ]
    assert translation.notes == {
        "content_left_out": ["redacted_thinking", "web_search_tool_result"],
        "content_rewritten": ["server_tool_use", "web_search_tool_result"],
    }


def test_a_stand_in_changes_nothing_in_the_turns_before_it():
    pdf = {"type": "document", "title": "Tides", "source": {"type": "url", "url": "u"}}
    turns = [user("Hi"), turn("assistant", tool_use("a")), turn("user", tool_result("a", "A"))]

    later = from_messages(*turns, turn("assistant", "So"), turn("user", pdf))

    assert contents(later) == [
        *contents(from_messages(*turns)),
        ("assistant", "So"),
        ("user", "Tides\n[A PDF (u) cannot be shown to you here.]"),
    ]


def test_a_compaction_block_replaces_what_came_before_it():
    summary = {"type": "compaction", "content": "Tides."}

    (role, first), *rest = contents(
        from_messages(user("Old"), turn("assistant", summary, "So"), user("More"))
    )

    assert (role, first.split("\n")[-1]) == ("user", "Tides.")
    assert rest == [("assistant", "So"), ("user", "More")]


def test_system_messages_add_and_remove_tools():
    def change(kind, **tool):
        return turn("system", {"type": f"tool_{kind}", "tool": tool})

    translation = from_messages(
        user("Hi"),
        change("removal", type="tool_reference", name="get_weather"),
        change("addition", type="tool_reference", name="late"),
        change("addition", type="tool_definition", definition=WEATHER_TOOL | {"name": "new"}),
        tools=[WEATHER_TOOL, WEATHER_TOOL | {"name": "late", "defer_loading": True}],
    )

    assert tool_names(translation) == ["late", "new"]
    assert "<system>Tool removed: get_weather</system>" in contents(translation)[0][1]


def test_settings_of_a_system_message_are_noted_as_ignored():
    settings = {
        "role": "system",
        "clear_at": "next_user_message",
        "output_config": {"effort": "low"},
    }

    assert from_messages(user("Hi"), settings).notes == {
        "settings_ignored": ["messages.clear_at", "messages.output_config"]
    }


@pytest.mark.parametrize(
    "fields",
    [{"thread": {"type": "continue", "previous_message_id": "m"}}, {"compaction": {"type": "x"}}],
)
def test_what_needs_state_on_the_server_is_refused(fields):
    with pytest.raises(UntranslatableError, match=f"^{next(iter(fields))}: "):
        from_messages(user("Hi"), **fields)


def test_an_unknown_block_is_refused_also_beside_one_that_has_a_stand_in():
    upload = {"type": "container_upload", "file_id": "f"}

    with pytest.raises(UntranslatableError, match=r"messages\.0\.content\.2: a 'hologram'"):
        from_messages(turn("user", text("Hi"), upload, {"type": "hologram"}))


@pytest.mark.parametrize(
    ("url", "read"),
    [
        ("DATA:text/plain;base64,aGkg\naGk=\n", "hi hi"),
        ("data:text/plain;base64,", ""),
        ("data:text/plain;base64,aGk", None),
        ("data:text/plain;base64,!!", None),
        ("data:text/plain;base64", None),
        ("data:text/plain,hi;base64,", None),
        ("data:text/plain;base64,aGk=aGk=", None),
    ],
)
def test_a_text_file_may_be_wrapped_or_empty_but_not_broken(url, read):
    file = {"type": "input_file", "filename": "a", "file_data": url}

    said = "[A file (a) cannot be shown to you here.]" if read is None else f"a\n{read}"
    assert contents(from_responses(user([file]))) == [("user", said)]


def test_a_text_file_is_read_and_any_other_is_named():
    notes = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,w6k="}
    pdf = notes | {"filename": "b.pdf", "file_data": "data:application/pdf;base64,JVBERi0="}

    translation = from_responses(user([notes]), call("a"), result("a", [pdf]))

    assert contents(translation)[::2] == [
        ("user", "a.txt\né"),
        ("tool", "[A file (b.pdf) cannot be shown to you here.]"),
    ]
    assert translation.notes["content_left_out"] == ["input_file"]


def test_past_calls_of_hosted_and_built_in_tools_become_function_calls():
    translation = from_responses(
        user("Hi"),
        {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "q"}},
        {"type": "apply_patch_call", "call_id": "p", "operation": {"path": "a"}},
        {"type": "apply_patch_call_output", "call_id": "p", "status": "failed"},
        {"type": "mcp_call", "id": "m", "name": "tide", "arguments": "{}", "output": "Noon"},
        said("Done."),
    )

    messages = translation.chat_request["messages"]
    assert [message["tool_calls"] for message in messages[1:-1:2]] == [
        [tool_call("w", '{"action": {"query": "q"}}', "web_search")],
        [tool_call("p", '{"operation": {"path": "a"}}', "apply_patch")],
        [tool_call("m", "{}", "tide")],
    ]
    assert [(message["tool_call_id"], message["content"]) for message in messages[2::2]] == [
        ("w", "[The result cannot be shown to you here.]"),
        ("p", '{"status": "failed"}'),
        ("m", "Noon"),
    ]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"remove": [{"type": "custom", "name": "patch"}]}, ["look"]),
        ({"add": [{"definition": PATCH_TOOL | {"name": "new"}}]}, ["patch", "look", "new"]),
        ({"replace": [{"reference": {"type": "function", "name": "look"}}]}, ["look"]),
        ({"replace": []}, []),
    ],
)
def test_a_configuration_update_changes_tools_and_settings(change, expected):
    update = {"type": "configuration_update", "tools": change, "reasoning": {"effort": "high"}}
    tools = [PATCH_TOOL, {"type": "function", "name": "look"}]

    translation = from_responses(user("Hi"), update, tools=tools, reasoning={"effort": "low"})

    assert tool_names(translation) == expected
    assert translation.chat_request["reasoning_effort"] == "high"


@pytest.mark.parametrize(
    ("fields", "is_refused"),
    [
        ({"tools": [{"type": "file_search"}, {"type": "code_interpreter"}]}, True),
        ({"tools": [{"type": "web_search"}], "tool_choice": "none"}, False),
        ({"tools": [{"type": "web_search"}, PATCH_TOOL]}, False),
    ],
)
def test_a_hosted_search_is_refused_only_where_the_answer_would_pass_for_its_result(
    fields, is_refused
):
    assert bool(from_responses(user("Hi"), **fields).refusal) is is_refused
