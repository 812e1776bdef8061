import functools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import vocabularies
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.reply_syntax import SampleTurns, UnreadableError
from tokentape.tokenization.templates.response_parser import ReplyParser, ResponseTemplate

TEMPLATES = [
    *("qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_5_nothink"),
    *("qwen3_6", "qwen3_coder", "qwen3_coder_next", "glm4moe", "glm4_7", "glm5_3", "llama3_1"),
    *("llama3_2", "deepseekv3", "deepseekv3_v6", "deepseekv4_1_flash", "gptoss"),
]
FAMILIES = [*TEMPLATES, "gpt-oss", "deepseek-v4"]
PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "tags": {"type": "array"}}
FUNCTION = {"name": "write", "description": "Write.", "parameters": {"properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
GLM_TEXT = "<arg_key>text</arg_key><arg_value>"
ARGUMENTS = {"text": '  if a < b:\n\tprint("é {1}")\n', "count": 12, "tags": ["1", {"a": None}]}


def model_of(name, **fields):
    if name not in TEMPLATES and name in FAMILIES:
        return vocabularies.chat_model(name)
    # DeepSeek's own templates print arguments that are text, and engines give them an object.
    source = vocabularies.template(name)
    if name.startswith("deepseekv3"):
        source = re.sub(r"(\['arguments'\])( *[+}])", r"\1|tojson\2", source)
    vocabulary = vocabularies.chat_model("qwen3").vocabulary
    return ChatModel(
        vocabulary, {"eos_token": "<|eos|>", "bos_token": ""}, {"default": source}, **fields
    )


@functools.cache
def template_of(name):
    syntax = SampleTurns(model_of(name), "vllm", {}, {}, with_tools=True).syntax(None)
    assert syntax.calls
    return ResponseTemplate.of(syntax.response_template)


@functools.cache
def called(name):
    """Return what a prompt has begun of a turn with one call, the rest, and its terminator."""
    function = {"name": "write", "arguments": json.dumps(ARGUMENTS)}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "function": function}]}
    request = {"messages": [{"role": "user", "content": "Go"}, reply], "tools": TOOLS}
    renderer = model_of(name).renderer("vllm", with_tools=True)
    rendering = renderer.render(request | {"add_generation_prompt": False}, check=False)
    text, turn = rendering.text, rendering.turns[-1]
    begun = template_of(name).begun_turn(text[: turn.start])
    return begun, text[turn.start : turn.body_end], text[turn.body_end : turn.end]


def read(name, *pieces, begun="", terminator="", is_cut=False):
    parser = ReplyParser(template_of(name), begun, TOOLS)
    parts = [part for piece in pieces for part in parser.feed(piece)]
    parts += parser.finish("", terminator, is_cut=is_cut)
    reasoning, content = (
        "".join(text for kind, text in parts if kind == wanted)
        for wanted in ("reasoning", "content")
    )
    calls = [(call.name, json.loads(call.arguments)) for kind, call in parts if kind == "call"]
    return reasoning, content, calls


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_reads_back_wherever_its_text_is_split(name):
    begun, text, terminator = called(name)

    for at in range(len(text)):
        _, content, calls = read(name, text[:at], text[at:], begun=begun, terminator=terminator)

        assert (content, calls) == ("", [("write", ARGUMENTS)])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_anywhere_is_never_repaired(name):
    begun, text, _ = called(name)
    start = text.index("write")

    for at in range(start + len("write"), len(text)):
        _, content, calls = read(name, text[:at], begun=begun, is_cut=True)

        assert calls == [("write", ARGUMENTS)] if calls else content.endswith(text[start:at])
        assert not calls or at > text.rindex("null") + len("null}]")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"count": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {}}'),
        ("qwen3", f"<tool_call>{'[' * 5000}</tool_call>"),
        ("qwen3_coder", "<tool_call><function=write><parameter=text>a</function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=write>text=a</function></tool_call>"),
        ("glm4_7", "<tool_call>write<arg_key>text</arg_key></tool_call>"),
        ("glm4_7", f"<tool_call>write{GLM_TEXT}1{GLM_TEXT}2</arg_value></tool_call>"),
        ("glm4_7", f"<tool_call>write{GLM_TEXT}1</arg_value>{GLM_TEXT}2</arg_value></tool_call>"),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=a>1<parameter=b>2</parameter></function></tool_call>",
        ),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("gpt-oss", '<|channel|>commentary to=functions.write<|message|>{"count": 1'),
        ("deepseekv3_v6", "<｜tool▁call▁begin｜>write<｜tool▁sep｜>{,}<｜tool▁call▁end｜>"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_is_the_text_that_the_model_wrote(name, text):
    assert read(name, text, terminator=called(name)[2]) == ("", text, [])


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", "a", "é", " ", "\n", "{", "}"]


@given(st.lists(st.sampled_from([*PIECES, '{"name": "f", "arguments": {}}'])))
def test_a_stream_reads_as_the_whole_text_does(pieces):
    text, end = "".join(pieces), {"terminator": "<|im_end|>"}

    reasoning, content, calls = streamed = read("qwen3", *pieces, **end)

    assert streamed == read("qwen3", text, **end) == read("qwen3", *text, **end)
    assert (reasoning + content).count("é") == text.count("é")
    assert len(calls) + (reasoning + content).count('"name"') == text.count('"name"')


def test_reasoning_that_the_prompt_has_opened_is_reasoning():
    begun = template_of("qwen3_6").begun_turn("<|im_start|>assistant\n<think>\n")

    assert read("qwen3_6", "Hm.</think>No <think>.", begun=begun) == ("Hm.", "No <think>.", [])


@pytest.mark.parametrize("name", ["gemma4", "mistral_large_4", "qwen3_coder_v2", "llama3"])
def test_a_model_whose_turns_do_not_read_back_is_refused(name):
    with pytest.raises(UnreadableError, match="The chat template"):
        SampleTurns(model_of(name), "vllm", {}, {}, with_tools=True).syntax(None)


def test_a_tokenizers_own_template_comes_first_if_it_holds():
    thinking = {"open": "<think>", "close": "</think>"}
    fields = {"reasoning_content": thinking, "content": {"close": "<|im_end|>"}}
    own = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model = model_of("qwen3", response_template=own)

    with_tools, without = (
        json.loads(
            SampleTurns(model, "vllm", {}, {}, with_tools=tools).syntax(None).response_template
        )
        for tools in (True, False)
    )

    assert without == own != with_tools


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, "null", None),
        ({"allOf": [{"type": "array"}]}, "[1]", [1]),
        ({"enum": [1, 2, 3]}, "3", 3),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"type": "number"}, "12345678901234567891", 12345678901234567891),
        ({"type": "number"}, "0.5", 0.5),
        ({"$ref": "#/$defs/Loop"}, "1", "1"),
    ],
)
def test_an_argument_has_the_type_that_its_schema_leads_to(schema, text, value):
    known = {"Point": {"properties": {"x": {}}}, "Loop": {"$ref": "#/$defs/Loop"}}
    parameters = {"properties": {"a": schema}, "$defs": known}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    call = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"

    ((_, read_call),) = ReplyParser(template_of("glm4_7"), "", tools).finish(call, "", is_cut=False)

    assert read_call.arguments == json.dumps({"a": value})
