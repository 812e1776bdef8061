import copy
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.client_requests import sent_by
from tests.support.lab import WEATHER
from tests.support.messages import (
    WEATHER_TOOL,
    request,
    text,
    thinking,
    tool_result,
    tool_use,
    turn,
)
from tests.support.toy import tool_call, user
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.messages import MESSAGES, to_chat

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SCHEMA = {"type": "object"}


def messages(*turns, **fields):
    return to_chat(request(*turns, **fields))["messages"]


def test_a_tool_conversation_becomes_plain_chat():
    chat = to_chat(
        request(
            turn("user", "One", "Two"),
            turn("assistant", thinking("Hm."), "Looking", tool_use("a", city="Zürich")),
            turn("user", tool_result("a", [text("21"), text("C")]), "Thanks"),
            system=[text("Be"), text("brief.") | {"cache_control": {"type": "ephemeral"}}],
            tools=[WEATHER_TOOL],
            metadata={"user_id": "u"},
        )
    )

    reply = {"role": "assistant", "content": "Looking", "reasoning_content": "Hm."}
    assert chat == request(
        {"role": "system", "content": "Be\nbrief."},
        user("One\nTwo"),
        reply | {"tool_calls": [tool_call("a", '{"city": "Zürich"}')]},
        {"role": "tool", "tool_call_id": "a", "content": "21\nC"},
        user("Thanks"),
        tools=[WEATHER],
    )


@pytest.mark.parametrize(
    "system",
    [
        [text("x-anthropic-billing-header: cc_version=2;"), text("Be brief.")],
        "x-anthropic-billing-header: cc_version=3;\nBe brief.",
    ],
)
def test_the_billing_line_does_not_reach_the_prompt(system):
    assert messages(user("Hi"), system=system)[0] == {"role": "system", "content": "Be brief."}


def test_later_system_text_joins_the_turn_before_it():
    found = messages(
        turn("system", "Early"),
        user("Hi"),
        turn("system", "A"),
        turn("assistant", tool_use("a")),
        turn("user", tool_result("a", "Done")),
        turn("system", "B"),
        turn("assistant", "OK"),
        turn("system", "C"),
        system="First",
    )

    assert [(m["role"], m["content"]) for m in found if m["role"] != "assistant"] == [
        ("system", "First\n\nEarly"),
        ("user", "Hi\n\n<system>A</system>"),
        ("tool", "Done\n\n<system>B</system>"),
        ("user", "<system>C</system>"),
    ]


def test_results_follow_the_order_of_their_calls_and_their_images_follow_them():
    calls = turn("assistant", tool_use("a"), tool_use("b"))
    results = turn("user", tool_result("b", "B"), tool_result("a", [text("A"), IMAGE]))

    assert messages(user("Hi"), calls, results)[2:] == [
        {"role": "tool", "tool_call_id": "a", "content": "A"},
        {"role": "tool", "tool_call_id": "b", "content": "B"},
        user([CHAT_IMAGE]),
    ]


@pytest.mark.parametrize(
    ("block", "content"),
    [
        (IMAGE, [CHAT_IMAGE]),
        (
            {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
            [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}],
        ),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}, "T\nD"),
        ({"type": "document", "source": {"type": "content", "content": [text("D")]}}, "D"),
        ({"type": "search_result", "title": "T", "source": "S", "content": [text("D")]}, "T\nS\nD"),
    ],
)
def test_what_a_user_can_attach(block, content):
    assert messages(turn("user", block)) == [user(content)]


def test_a_last_assistant_turn_is_continued_and_then_merged_with_its_continuation():
    asked = [user("Count"), turn("assistant", "1, ")]

    chat = to_chat(request(*asked))

    assert (chat["continue_final_message"], chat["add_generation_prompt"]) == (True, False)
    assert messages(*asked, turn("assistant", "2"), user("More"))[1]["content"] == "1, 2"
    assert to_chat(request(user("Count"), turn("assistant", ""))) == request(user("Count"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop_sequences": ["END"]}, {"stop": ["END"]}),
        ({"temperature": 0, "top_k": 5, "seed": 1}, {"temperature": 0, "top_k": 5, "seed": 1}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"tool_choice": "auto", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "get_weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
        ),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            {
                "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
                "reasoning_effort": "low",
            },
        ),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "output", "schema": SCHEMA, "strict": True},
                }
            },
        ),
    ],
)
def test_settings(fields, expected):
    chat = to_chat(request(user("Hi"), tools=[WEATHER_TOOL], **fields))

    assert chat == request(user("Hi"), tools=[WEATHER], **expected)


def test_a_tool_keeps_its_strictness_and_examples():
    tool = {"name": "f", "input_schema": SCHEMA, "strict": True, "input_examples": [{"a": 1}]}

    (found,) = to_chat(request(user("Hi"), tools=[tool]))["tools"]

    described = {"name": "f", "description": 'Example inputs: [{"a": 1}]'}
    assert found["function"] == described | {"parameters": SCHEMA, "strict": True}


def test_what_is_left_out_is_noted():
    asked = request(
        user("Hi"),
        tools=[WEB_SEARCH],
        tool_choice={"type": "auto"},
        thinking={"type": "enabled", "budget_tokens": 1024},
        context_management={"edits": [{"type": "clear_tool_uses_20250919"}]},
        container="c",
    )

    translation = MESSAGES.translate(asked, None)

    assert translation.chat_request.keys().isdisjoint({"tools", "tool_choice", "container"})
    assert translation.notes == {
        "tools_left_out": ["web_search_20250305"],
        "settings_ignored": ["container", "thinking.budget_tokens", "context_management"],
    }
    assert MESSAGES.translate(sent_by("claude-code", 1)["body"], None).notes == {}


def test_a_deferred_tool_is_shown_once_it_is_loaded_or_if_nothing_could_load_it():
    def shown(body):
        return {tool["function"]["name"] for tool in to_chat(body)["tools"]}

    before, after = (sent_by("claude-code", number)["body"] for number in (31, 32))
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}

    assert shown(after) - shown(before) == {"NotebookEdit"}
    assert to_chat(after)["messages"][-1]["content"] == "Tool loaded: NotebookEdit"
    assert "DeferredToolPlaceholder" not in shown(after)
    assert "DeferredToolPlaceholder" in shown(after | {"tools": [*after["tools"], search]})


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"model": "policy"}, "messages must be a list"),
        (request(user("Hi"), n=2), "n must be 1"),
        (request("Hi"), "messages.0 must be an object"),
        (request({"role": "user"}), "messages.0.content must be a list"),
        (request(turn("tool", "Hi")), "messages.0: the role 'tool'"),
        (request(turn("user", {"type": "text"})), "messages.0.content.0.text must be a string"),
        (request(turn("user", "Hi", {"type": "video"})), "messages.0.content.1: a 'video' block"),
        (request(turn("assistant", {"type": "redacted_thinking"})), "'redacted_thinking'"),
        (request(turn("assistant", {"type": "server_tool_use"})), "'server_tool_use'"),
        (request(turn("user", IMAGE | {"source": {"type": "file"}})), "image from a 'file'"),
        (request(turn("user", IMAGE | {"type": "document"})), "document from a 'base64'"),
        (request(system=[IMAGE]), "system.0: system content of the type 'image'"),
        (request(tools=[{"type": "bash_20250124", "name": "bash"}]), "tools.0: a 'bash_20250124'"),
        (request(tools=[{"name": "f"}]), "tools.0.input_schema must be an object"),
        (
            request(tools=[WEB_SEARCH], tool_choice={"type": "tool", "name": "web_search"}),
            "tool_choice: forcing 'web_search'",
        ),
        (request(tools=[WEB_SEARCH], tool_choice={"type": "any"}), "tool_choice: forcing a call"),
        (request(output_format={"type": "regex"}), "output_format: the format 'regex'"),
    ],
)
def test_a_refusal_names_the_item(asked, named):
    with pytest.raises(UntranslatableError, match=re.escape(named)):
        to_chat(asked)


@pytest.mark.parametrize(
    ("client", "numbers"),
    [
        ("claude-code", [1, 2, 3, 4, 5, 8]),
        ("claude-code", [6, 7]),
        ("claude-code", [18, 19, 20, 21]),
        ("claude-code", [22, 23, 24, 25]),
        ("claude-code", [26, 27, 28]),
        ("claude-code", [34, 35]),
        ("opencode", [11, 12, 13, 14]),
    ],
)
def test_what_real_agents_send_only_grows(client, numbers):
    earlier = []
    for number in numbers:
        later = to_chat(sent_by(client, number)["body"])["messages"]
        assert later[: len(earlier)] == earlier
        assert len(later) > len(earlier)
        assert "system" not in [message["role"] for message in later[1:]]
        earlier = later


WORDS = st.text("ab \n", max_size=3)
BETWEEN_REPLIES = st.lists(
    st.builds(turn, st.sampled_from(["user", "system"]), WORDS) | st.just(turn("user", IMAGE)),
    max_size=3,
)


def respelled(draw, message):
    """Write a turn as Claude Code might the next time."""
    blocks = message["content"]
    if len(blocks) == 1 and blocks[0]["type"] == "text":
        return message | {"content": draw(st.sampled_from([blocks, blocks[0]["text"]]))}
    is_results = blocks[0]["type"] == "tool_result"
    return message | {"content": draw(st.permutations(blocks))} if is_results else message


@given(st.data())
def test_any_conversation_that_only_grows_gives_messages_that_only_grow(data):
    draw = data.draw
    turns = [*draw(BETWEEN_REPLIES), turn("user", "Go")]
    for step in range(3):
        earlier = messages(*turns)
        ids = [f"{step}-{n}" for n in range(draw(st.integers(0, 3)))]
        results = [tool_result(i, draw(WORDS | st.just([text(i), IMAGE]))) for i in ids]
        turns.append(turn("assistant", thinking(draw(WORDS)), draw(WORDS), *map(tool_use, ids)))
        turns += [turn("user", *results or ["More"]), *draw(BETWEEN_REPLIES)]

        later = messages(*(respelled(draw, message) for message in turns))
        assert later[: len(earlier)] == earlier


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_a_wrong_value_anywhere_is_refused_or_converted_and_never_crashes():
    asked = copy.deepcopy(
        request(
            turn("user", "Hi", IMAGE),
            turn("assistant", thinking("Hm"), tool_use("a")),
            turn("user", tool_result("a", [{"type": "tool_reference", "tool_name": "f"}])),
            system=[text("S")],
            tools=[WEATHER_TOOL | {"defer_loading": True, "input_examples": [{}]}, WEB_SEARCH],
            tool_choice={"type": "tool", "name": "get_weather"},
            thinking={"type": "adaptive"},
            output_config={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
            context_management={"edits": [{"keep": "all"}]},
            chat_template_kwargs={"a": 1},
        )
    )
    outcomes = set()
    for holder, key in places(asked):
        right = holder[key]
        for holder[key] in (None, 1, "x", [], [[]], {}, {"type": []}):
            try:
                outcomes.add(type(to_chat(asked)))
            except UntranslatableError:
                outcomes.add(UntranslatableError)
        holder[key] = right

    assert outcomes == {dict, UntranslatableError}
