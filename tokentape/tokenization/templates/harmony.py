"""Harmony, the format of gpt-oss, as vLLM writes it for Chat Completions.

The Harmony packages return ids without their sources, and the two of them install the same module,
so one of them would break the other in a trainer's environment. The tests compare us with vLLM's.
"""

import json
from collections.abc import Iterator
from typing import Any

from tokentape.engines.preprocessing import texts_of
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.model.marked import concat, join, mark, plain
from tokentape.model.messages import SYSTEM_ROLES
from tokentape.tokenization.templates.conversation import SCHEMA, Conversation
from tokentape.tokenization.templates.patches import preserves

_SYSTEM = """You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: {date:%Y-%m-%d}

Reasoning: {effort}

# Valid channels: analysis, commentary, final. Channel must be included for every message."""
_SYSTEM_WITH_TOOLS = "\nCalls to these tools must go to the commentary channel: 'functions'."

OPENAI_HARMONY: JsonObject = {"recipient_first": True}
"""The arguments for that package's header of a tool result. vLLM 0.35 has oss-harmony's."""


class Harmony:
    source: str | None = None
    takes_messages_as_sent = True
    escapes_bodies = True

    def __init__(self, preserving: bool) -> None:
        self._preserving = preserving

    def render(self, conversation: Conversation) -> str:
        messages, arguments = conversation.messages, conversation.arguments
        keeps = self._preserving and preserves(arguments)
        finals = [at for at, message in enumerate(messages) if _is_final(message)]
        if finals and finals[-1] == len(messages) - 1 and not conversation.add_generation_prompt:
            returned, reasons_from = finals[-1], finals[-2] + 1 if len(finals) > 1 else 0
        else:
            returned, reasons_from = None, finals[-1] + 1 if finals else 0
        names = {
            call.get("id"): plain(call["function"]["name"])
            for message in messages
            for call in message.get("tool_calls", [])
        }
        parts = list(_preamble(conversation))
        for at, message in enumerate(messages):
            role, text = message["role"], _text(message)
            if role == "assistant":
                end = "<|return|>" if keeps or at == returned else "<|end|>"
                parts += _assistant(message, arguments, keeps, keeps or at >= reasons_from, end)
            elif role == "tool":
                name = names.get(message.get("tool_call_id"), "")
                is_older = bool(arguments.get("recipient_first"))
                parts.append(_message(_addressed(f"functions.{name}", "assistant", is_older), text))
            elif role not in SYSTEM_ROLES:
                parts.append(_message(role, text))
            elif at:
                parts.append(_message("developer", "# Instructions\n\n" + text))
        return concat([*parts, "<|start|>assistant" * conversation.add_generation_prompt])


def _preamble(conversation: Conversation) -> Iterator[str]:
    first, tools = conversation.messages[0], conversation.tools
    effort = conversation.arguments.get("reasoning_effort") or "medium"
    system = _SYSTEM.format(date=conversation.now, effort=effort)
    yield _message("system", system + _SYSTEM_WITH_TOOLS * bool(tools))
    sections = []
    if first["role"] in SYSTEM_ROLES and (_text(first) or tools):
        sections.append("# Instructions\n\n" + _text(first))
    if tools:
        types = "".join(function_type(tool["function"]) + "\n\n" for tool in tools)
        head = "# Tools\n\n## functions\n\nnamespace functions {\n\n"
        sections.append(head + mark(types, SCHEMA) + "} // namespace functions")
    if sections:
        yield _message("developer", join("\n\n", sections))


def _assistant(
    message: JsonObject, arguments: JsonObject, keeps: bool, with_reasoning: bool, end: str
) -> Iterator[str]:
    text, calls = _text(message), message.get("tool_calls", [])
    reasoning = message.get("reasoning") if with_reasoning else None
    analysis = [_message("assistant<|channel|>analysis", reasoning)] if reasoning else []
    preamble = [_message("assistant<|channel|>commentary", text)] if text and calls else []
    # The model reasons first. vLLM writes the two back the other way round.
    yield from analysis + preamble if keeps else preamble + analysis
    # The model names the channel first. vLLM writes that, too, back the other way round.
    content_type = arguments.get("tool_content_type", "<|constrain|>json" if keeps else "json")
    for call in calls:
        header = _addressed("assistant", "functions." + call["function"]["name"], not keeps)
        header += f" {content_type}" if content_type else ""
        yield _message(header, call["function"]["arguments"], "<|call|>")
    if _is_final(message):
        yield _message("assistant<|channel|>final", text, end)


def _addressed(author: str, recipient: str, recipient_first: bool) -> str:
    parts = ["<|channel|>commentary", " to=" + recipient]
    return concat([author, *(reversed(parts) if recipient_first else parts)])


def _message(header: str, body: str, end: str = "<|end|>") -> str:
    return concat(["<|start|>", header, "<|message|>", body, end])


def _text(message: JsonObject) -> str:
    return concat(texts_of(message))


def _is_final(message: JsonObject) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message and bool(_text(message))


_SIMPLE = {"number": "number", "integer": "number", "boolean": "boolean"}


def function_type(function: JsonObject) -> str:
    description = function.get("description") or ""
    lines = description.removesuffix("\n").split("\n") if description else []
    comments = "".join("// {}\n".format(line.removesuffix("\r")) for line in lines)
    parameters = function.get("parameters")
    argument = "" if parameters is None else f"_: {_type(parameters, '')}"
    return f"{comments}type {function['name']} = ({argument}) => any;"


def _type(value: Any, indent: str) -> str:
    schema = as_object(value)
    kind = schema.get("type")
    if isinstance(schema.get("oneOf"), list):
        variants = map(as_object, schema["oneOf"])
        return "".join(f"\n{indent} | {_variant(v, indent, _description(v))}" for v in variants)
    if isinstance(kind, list):
        names = ["number" if name == "integer" else name for name in kind if isinstance(name, str)]
        return " | ".join(names) or "any"
    if kind == "object":
        return "".join(_object(schema, indent))
    if kind == "array":
        return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    if kind == "string":
        choices = [f'"{choice}"' for choice in _list(schema, "enum") if isinstance(choice, str)]
        return " | ".join(choices) or "string"
    return _SIMPLE.get(str(kind), "any")


def _object(schema: JsonObject, indent: str) -> Iterator[str]:
    if (description := _description(schema)) is not None:
        yield f"{indent}// {description}\n"
    yield "{\n"
    for key, value in as_object(schema.get("properties")).items():
        name = key if key in _list(schema, "required") else f"{key}?"
        for line in _property(name, as_object(value), indent):
            yield f"{indent}{line}\n"
    yield f"{indent}}}"


def _property(name: str, schema: JsonObject, indent: str) -> Iterator[str]:
    description = _description(schema)
    if isinstance(schema.get("title"), str):
        yield from (f"// {schema['title']}", "//")
    if description is not None and "oneOf" not in schema:
        yield f"// {description}"
    if examples := _list(schema, "examples"):
        yield "// Examples:"
        yield from (f'// - "{example}"' for example in examples if isinstance(example, str))
    if not isinstance(schema.get("oneOf"), list):
        default = f" // {_default(schema)}" if "default" in schema else ""
        yield f"{name}: {_nullable(schema, indent + '    ')},{default}"
        return
    variants = [as_object(variant) for variant in schema["oneOf"]]
    is_above = description is not None and description not in map(_description, variants[:1])
    if is_above:
        yield f"// {description}"
    if "default" in schema:
        yield f"// {_default(schema)}"
    yield f"{name}:"
    for at, variant in enumerate(variants):
        is_said = (is_above and at == 0) or _description(variant) == description
        yield f" | {_variant(variant, indent, None if is_said else _description(variant))}"
    yield ","


def _variant(schema: JsonObject, indent: str, description: str | None) -> str:
    notes = [] if description is None else [description]
    notes += [_default(schema)] if "default" in schema else []
    return _nullable(schema, indent + "   ") + (f" // {' '.join(notes)}" if notes else "")


def _nullable(schema: JsonObject, indent: str) -> str:
    written = _type(schema, indent)
    is_missing = schema.get("nullable") is True and "null" not in written
    return f"{written} | null" if is_missing else written


def _default(schema: JsonObject) -> str:
    value = schema["default"]
    if isinstance(value, str):
        return f"default: {value}" if _list(schema, "enum") else f'default: "{value}"'
    return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _description(schema: JsonObject) -> str | None:
    description = schema.get("description")
    return description if isinstance(description, str) else None


def _list(schema: JsonObject, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
