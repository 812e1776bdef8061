"""Harmony, the format of gpt-oss, as vLLM writes it for Chat Completions.

The Harmony packages return ids without their sources, and the two of them install the same module,
so one of them would break the other in a trainer's environment. The tests compare us with vLLM's.
"""

from collections.abc import Iterator

from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import SYSTEM_ROLES
from tokentape.tokenization.rendering.conversation import SCHEMA, Conversation, texts_of
from tokentape.tokenization.rendering.marked import concat, join, mark, plain
from tokentape.tokenization.rendering.preserving import preserves
from tokentape.tokenization.rendering.typescript import function_type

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
