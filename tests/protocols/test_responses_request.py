import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import toy
from tests.support.lab import WEATHER
from tests.support.responses import PATCH_TOOL, WEATHER_TOOL, call, result, said, thought
from tests.support.toy import tool_call, user
from tokentape.protocols.base import Previous, UntranslatableError
from tokentape.protocols.responses import RESPONSES, chat_messages, to_chat

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "auto"}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": IMAGE["image_url"]}}
AGENTS = {
    "type": "namespace",
    "name": "agents",
    "description": "Helpers.",
    "tools": [{"type": "function", "name": "spawn", "description": "Start one."}, PATCH_TOOL],
}


def chat(items="Hi", **fields):
    return to_chat({"model": "policy", "input": items} | fields)


def developer(text):
    return {"role": "developer", "content": [{"type": "input_text", "text": text}]}


def names(request):
    return [tool["function"]["name"] for tool in request["tools"]]


def after(request, reply, previous=None):
    translation = RESPONSES.translate(request, previous)
    response = translation.response(toy.completion({"messages": []}, reply), None)
    return Previous(request, response, translation.chat_request)


def test_a_tool_conversation_becomes_plain_chat():
    items = [developer("Be kind."), user("Hi"), thought("Hm."), said("Wait.")]
    items += [call("a"), call("b"), result("b", "B"), result("a", "A")]

    assert chat(items, instructions="Be brief.", tools=[WEATHER_TOOL | {"strict": False}]) == {
        "model": "policy",
        "messages": [
            {"role": "system", "content": "Be brief.\n\nBe kind."},
            user("Hi"),
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning_content": "Hm.",
                "tool_calls": [tool_call("a"), tool_call("b")],
            },
            {"role": "tool", "tool_call_id": "a", "content": "A"},
            {"role": "tool", "tool_call_id": "b", "content": "B"},
        ],
        "tools": [WEATHER],
    }


def test_a_strict_tool_stays_strict():
    (tool,) = chat(tools=[WEATHER_TOOL | {"strict": True}])["tools"]

    assert tool["function"] == WEATHER["function"] | {"strict": True}


def test_each_message_knows_its_items():
    items = [user("Hi"), thought("Hm."), call("a"), call("b"), result("a"), said("A"), said("B")]

    assert [at for _, at in chat_messages(items)] == [(0,), (1, 2, 3), (4,), (5,), (6,)]


def test_developer_text_in_mid_conversation_joins_the_turn_before_it():
    messages = chat([user("Hi"), call("a"), result("a"), developer("Stop now.")])["messages"]

    assert messages[-1]["content"] == "21 C\n\n<system>Stop now.</system>"


def test_images_reach_the_model_from_users_and_from_tools():
    look = {"type": "input_text", "text": "Look."}
    items = [user([look, IMAGE]), call("a"), result("a", [look, IMAGE])]

    first, _, output, shown = chat(items)["messages"]

    assert first["content"] == [{"type": "text", "text": "Look."}, CHAT_IMAGE]
    assert (output["content"], shown) == ("Look.", user([CHAT_IMAGE]))


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_reasoning_comes_back_from_whichever_form_the_client_kept(kept):
    item, _ = after({"input": "Hi"}, {"reasoning": "\nHm. \n", "content": "A"}).response["output"]

    messages = chat([user("Hi"), {"type": "reasoning", kept: item[kept]}, said("A")])["messages"]

    assert messages[1]["reasoning_content"] == "\nHm. \n"


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [
        ('{"b": 1.0,  "a":"\\u00e9" }', '{"b": 1.0,  "a":"\\u00e9" }'),
        ("", "{}"),
        ('{"a": Paris', '{"invalid_arguments": "{\\"a\\": Paris"}'),
        ("[1]", '{"invalid_arguments": "[1]"}'),
    ],
)
def test_past_arguments_keep_their_spelling_and_are_always_an_object(arguments, sent):
    assert chat([user("Hi"), call("a", arguments)])["messages"][1]["tool_calls"] == [
        tool_call("a", sent)
    ]


def test_custom_and_namespace_tools_become_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /x+/"}
    custom = {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": 'é"\n'}
    items = [user("Hi"), custom, call("b", name="spawn") | {"namespace": "agents"}]

    request = chat(items, tools=[PATCH_TOOL | {"format": grammar}, AGENTS])

    assert names(request) == ["patch", "agents__spawn", "agents__patch"]
    assert [tool["function"]["description"] for tool in request["tools"]] == [
        "Edit a file.\n\n`input` must follow this lark grammar:\nstart: /x+/",
        "Helpers.\n\nStart one.",
        "Edit a file.",
    ]
    assert request["messages"][1]["tool_calls"] == [
        tool_call("a", '{"input": "é\\"\\n"}', "patch"),
        tool_call("b", name="agents__spawn"),
    ]


def test_items_add_tools():
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "spawn"}}
    found = {"type": "tool_search_output", "call_id": "a", "tools": [AGENTS]}
    items = [{"type": "additional_tools", "tools": [PATCH_TOOL]}, user("Hi"), search, found]

    request = chat(items, tools=[{"type": "tool_search", "execution": "client"}])

    assert names(request) == ["tool_search", "patch", "agents__spawn", "agents__patch"]
    assert request["messages"][1]["tool_calls"] == [
        tool_call("a", '{"query": "spawn"}', "tool_search")
    ]
    assert "agents__spawn" in request["messages"][2]["content"]


def test_what_is_left_out_or_ignored_is_noted():
    tools = [{"type": "web_search"}, {"type": "tool_search"}]
    request = {"input": "Hi", "tools": tools, "tool_choice": "auto", "parallel_tool_calls": True}

    translation = RESPONSES.translate(request | {"truncation": "auto"}, None)

    assert translation.chat_request == {"messages": [user("Hi")]}
    assert translation.notes == {
        "tools_left_out": ["web_search", "tool_search"],
        "settings_ignored": ["truncation"],
    }


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": "required"}, {"tool_choice": "required"}),
        ({"tool_choice": WEATHER_TOOL}, {"tool_choice": named("get_weather")}),
        ({"tool_choice": PATCH_TOOL}, {"tool_choice": named("agents__patch")}),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [WEATHER_TOOL]}},
            {"tool_choice": "auto", "tools": [WEATHER]},
        ),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        ({"max_output_tokens": 5, "temperature": 0}, {"max_tokens": 5, "temperature": 0}),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        ({"stop": ["x"], "top_k": 3}, {"stop": ["x"], "top_k": 3}),
        ({"store": False, "metadata": {"a": "b"}, "top_logprobs": 2, "top_p": None}, {}),
        (
            {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
            {"logprobs": True, "top_logprobs": 2},
        ),
        ({"text": {"format": {"type": "text"}}}, {}),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {}},
                }
            },
        ),
    ],
)
def test_settings(fields, expected):
    tools = [WEATHER_TOOL, AGENTS]

    assert chat(tools=tools, **fields) == chat(tools=tools) | expected


@pytest.mark.parametrize(
    ("fields", "named_in_error"),
    [
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input.0: an item of type 'item_"),
        ({"input": [user("Hi"), {"id": "x"}]}, "input.1: an item of type 'item_reference'"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": [{"type": "compaction_trigger"}]}, "'compaction_trigger'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "another server"),
        ({"input": [user([{"type": "input_file"}])]}, "input.0.content.0: a part of type"),
        ({"input": [user([{"type": "input_image", "file_id": "f"}])]}, "file_id"),
        ({"input": [{"role": "system", "content": [IMAGE]}]}, "an image under the role 'system'"),
        ({"input": [{"role": "critic", "content": ""}]}, "'critic'"),
        ({"input": [result(None)]}, "input.0.call_id must be a string"),
        ({"input": []}, "no message"),
        ({"input": 3}, "input must be"),
        ({"tools": [{"type": "local_shell"}]}, "tools.0: a tool of type 'local_shell'"),
        ({"tools": [AGENTS, PATCH_TOOL | {"name": "agents__spawn"}]}, "'agents__spawn'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tool is left"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice: a tool of type 'web_search'"),
        ({"tool_choice": WEATHER_TOOL}, "not one of tools"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"n": 2}, "n must be 1"),
        ({"previous_response_id": "resp_1"}, "not stored"),
    ],
)
def test_what_has_no_chat_form_is_refused_by_name(fields, named_in_error):
    with pytest.raises(UntranslatableError, match=re.escape(named_in_error)):
        chat(**fields)


def test_a_chain_of_previous_responses_is_the_whole_conversation_with_the_newest_instructions():
    opening = [{"type": "additional_tools", "tools": [AGENTS]}, developer("Be kind."), user("Hi")]
    reply = {"reasoning": "Hm.", "tool_calls": [tool_call("a", name="agents__spawn")]}
    first = after({"input": opening, "instructions": "One.", "tools": [WEATHER_TOOL]}, reply)
    second = after({"input": [result("a")], "instructions": "Two."}, {"content": "Done."}, first)

    chained = to_chat({"input": "Thanks", "tools": [PATCH_TOOL]}, second)

    whole = [*opening, *first.response["output"], result("a"), said("Done."), user("Thanks")]
    assert chained == to_chat({"input": whole, "tools": [PATCH_TOOL]})
    assert chained["messages"][0] == {"role": "system", "content": "Be kind."}
    assert names(chained) == ["patch", "agents__spawn", "agents__patch"]


TEXTS = st.sampled_from(["", " ", "a", "\n\nb\n"])
PROMPTS = st.lists(st.builds(user, TEXTS) | st.builds(developer, TEXTS), max_size=3)
REPLIES = st.fixed_dictionaries(
    {
        "reasoning": TEXTS,
        "content": TEXTS,
        "tool_calls": st.lists(st.builds(tool_call, st.uuids().map(str)), max_size=2),
    }
)


@given(TEXTS, PROMPTS, st.lists(st.tuples(REPLIES, PROMPTS), max_size=4))
def test_a_growing_conversation_only_grows_whether_resent_or_named(instructions, opening, turns):
    request = {"instructions": instructions, "input": [*opening, user("Hi")]}
    items, previous = request["input"], None
    for reply, prompts in turns:
        previous = after(request, reply, previous)
        new = [result(c["id"]) for c in reversed(reply["tool_calls"])] + prompts or [user("Go on")]
        items = items + previous.response["output"] + new
        request = request | {"input": new}

        messages = to_chat(request, previous)["messages"]

        assert messages == chat(items, instructions=instructions)["messages"]
        before = previous.chat_request["messages"]
        assert messages[: len(before)] == before


def with_each_value_replaced(value):
    yield from (None, 3, "x", [], [3], {}, {"type": []})
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: other} for other in with_each_value_replaced(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from (
                [*value[:at], other, *value[at + 1 :]] for other in with_each_value_replaced(item)
            )


def test_a_value_of_the_wrong_type_anywhere_is_served_or_refused_and_never_a_crash():
    request = {
        "instructions": "Be brief.",
        "input": [developer("A"), user([IMAGE]), thought("B"), said("C"), call("a"), result("a")],
        "tools": [AGENTS, PATCH_TOOL | {"format": {"type": "grammar", "definition": "x"}}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [PATCH_TOOL]},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
    }
    refused = 0
    for broken in with_each_value_replaced(request):
        try:
            assert not isinstance(broken, dict) or to_chat(broken)["messages"]
        except UntranslatableError:
            refused += 1
    assert refused
