"""Reading Chat messages in any of their usual spellings, and saying when two are the same."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

from tokentape.model import jsonio
from tokentape.model.images import kind_of, medium_key, sha256_of
from tokentape.model.jsonio import JsonObject, as_object, objects

SYSTEM_ROLES = ("system", "developer")
THINK_END = "</think>"
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")

TEXT_PARTS = dict.fromkeys(("text", "input_text", "output_text"), "text") | {"refusal": "refusal"}
"""The types of content parts that are text, each with the field that holds it."""
TEMPLATE_FIELDS = (
    *("chat_template", "chat_template_kwargs", "documents"),
    *("reasoning_effort", "reasoning", "thinking"),
)
"""They choose a request's template and its arguments."""
TURN_FIELDS = tuple(name for name in TEMPLATE_FIELDS if name != "documents")
"""Those that shape a turn. Documents differ by call, and stand before any reply."""
ENDING_FIELDS = ("add_generation_prompt", "continue_final_message")
"""They say how a prompt ends."""
PROMPT_FIELDS = ("tools", "tool_choice", "response_format", *TEMPLATE_FIELDS, *ENDING_FIELDS)
"""Beside the model and the messages, all that a prompt is rendered from."""

# Where the generation prompt opens the block, a reply has only the closing tag.
_INLINE_REASONING = re.compile(
    r"\s*<think>(.*?)</think>(.*)|((?:(?!</?think>).)*)</think>(\n.*)", re.DOTALL
)
_LOOKS_RANDOM = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{9}")


class Strictness(IntEnum):
    """How alike two messages must be to count as the same. Each level ignores more."""

    VERBATIM = 0
    """All that a template can see."""
    RESPELLED = 1
    """Ignores the whitespace around a reply, and how the JSON of its arguments is spelled."""
    ANSWER = 2
    """Ignores a reply's reasoning too."""
    CONTENT = 3
    """Ignores call ids and names too."""


class MessageKey(NamedTuple):
    role: str
    text: str
    reasoning: str
    calls: tuple[tuple[str, str], ...]
    """Each call's id, and its name with its arguments."""
    details: str


def message_key(message: JsonObject, strictness: Strictness) -> MessageKey:
    """Return a value that is equal for messages that are the same at this level.

    Stored hashes are made from these, so what a level ignores must never change.
    """
    role, text = str(message.get("role", "assistant")), _joined(message, _digested)
    is_verbatim, has_ids = strictness is Strictness.VERBATIM, strictness < Strictness.CONTENT
    reasoning = reasoning_of(message) if strictness < Strictness.ANSWER else ""
    if role == "assistant" and not is_verbatim:
        text = text if strictness is Strictness.RESPELLED else text.rpartition(THINK_END)[2]
        text, reasoning = text.strip(), reasoning.strip()
    calls = tuple(
        (str(call.get("id") or "") * has_ids, _signature(call, respelled=not is_verbatim))
        for call in calls_of(message)
    )
    details = [message.get("name"), message.get("tool_call_id")] if has_ids else []
    if is_verbatim:  # Engines put a separator between parts.
        parts = objects(message.get("content"))
        details += [message.get("refusal"), message.get("thinking"), [*map(_digested, parts[1:])]]
    return MessageKey(role, text, reasoning, calls, repr(details) if any(details) else "")


def flattened(message: JsonObject) -> JsonObject:
    """Return a message with one text for its content and refusal. A key stands for each medium."""
    texts = [texts_in({"content": [p]}) or [_digested(p)] for p in objects(message.get("content"))]
    texts.append(texts_in(message | {"content": None} if texts else message))
    return message | {"content": as_one_text(chain(*texts)), "refusal": None}


def without_spaces(message: JsonObject) -> str:
    """Return a text that is equal however the message's parts were joined, or its lines broken."""
    return "".join(text_of(flattened(message)).split())


def said_key(message: JsonObject) -> list[Any]:
    """Equal for messages that say the same in any format's spelling, reasoning apart."""
    key = message_key(flattened(message), Strictness.CONTENT)
    name = None if key.role == "tool" else message.get("name") or None
    return [*key, name, None if key.calls else message.get("function_call")]


def is_copy(sent: JsonObject, original: JsonObject, strictness: Strictness) -> bool:
    """Whether a message is the original at this level, with its reasoning or with none."""
    if sent == original:
        return True
    read = reasoning_of if strictness is Strictness.VERBATIM else _thought
    if (thought := read(sent)) and thought != read(original):
        return False
    one, other = (message_key(m, strictness)._replace(reasoning="") for m in (sent, original))
    return one == other


def text_of(message: JsonObject) -> str:
    """Return the content as one string. A part that is not text stands as its JSON."""
    return _joined(message, _text)


def reasoning_of(message: JsonObject) -> str:
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return reasoning if isinstance(reasoning, str) else ""


def any_reasoning(message: JsonObject) -> str:
    """Return the reasoning under any of its names. Keys are made with only the first two."""
    found = (message.get(name) for name in REASONING_FIELDS)
    return next((text for text in found if text and isinstance(text, str)), "")


def texts_in(message: JsonObject) -> list[str]:
    """Return the texts of the content and of a refusal, without the parts that are no text."""
    content = message.get("content")
    parts = (part for part in objects(content) if not kind_of(part))
    found = [part.get(TEXT_PARTS.get(str(part.get("type")), "text")) for part in parts] or [content]
    return [text for text in (*found, message.get("refusal") or None) if isinstance(text, str)]


def as_one_text(texts: Iterable[str], separator: str = "\n") -> str:
    """Join a message's texts where a format has room for only one."""
    return separator.join(filter(None, texts))


def reasoning_in(reply: JsonObject) -> str:
    """Return the reasoning, also where a server with no parser has left it in the text."""
    return (reasoning_of(reply) + text_of(reply).rpartition(THINK_END)[0]).strip()


def reasoning_key(message: JsonObject) -> str:
    """Equal for the same reasoning, under any name or in the text. Keys of content leave it out."""
    if message.get("role") not in (None, "assistant"):
        return ""
    once = with_reasoning_once(message)
    return any_reasoning(once).strip() + _thought({"content": once.get("content")})


def with_reasoning_apart(reply: JsonObject) -> JsonObject:
    """Return a reply with the think block at the start of its text as its reasoning."""
    text = text_of(reply)
    match = THINK_END in text and _INLINE_REASONING.fullmatch(text)
    if not match or any(reply.get(name) for name in REASONING_FIELDS):
        return reply
    reasoning, answer = (group for group in match.groups() if group is not None)
    others = {name: value for name, value in reply.items() if name not in REASONING_FIELDS}
    return others | {"content": answer.lstrip("\n"), "reasoning_content": reasoning.strip("\n")}


def with_reasoning_once(reply: JsonObject) -> JsonObject:
    """Take a think block out of the text if it adds nothing to the reasoning beside it."""
    if not (thought := any_reasoning(reply).strip()):
        return reply
    inline = with_reasoning_apart({"content": reply.get("content")})
    is_repeated = "reasoning_content" in inline and reasoning_of(inline).strip() in ("", thought)
    return reply | {"content": inline["content"]} if is_repeated else reply


def with_call_ids(messages: list[JsonObject]) -> list[JsonObject]:
    """Give each tool call an id, and each result that of its call: by name, or else in order."""
    paired: list[JsonObject] = []
    waiting: list[JsonObject] = []
    for at, message in enumerate(messages):
        if calls := calls_of(message):
            waiting = [c if c.get("id") else c | {"id": _id(at, n, c)} for n, c in enumerate(calls)]
            paired.append(message | {"tool_calls": list(waiting)})
        elif message.get("role") == "tool" and waiting:
            if own := message.get("tool_call_id"):
                fitting = [call for call in waiting if call["id"] == own]
            else:
                name = message.get("name")
                fitting = [c for c in waiting if name_and_arguments(c)[0] == name] or waiting
            paired.append(message | {"tool_call_id": own or fitting[0]["id"]})
            waiting = [call for call in waiting if not fitting or call is not fitting[0]]
        else:
            paired.append(message)
    return paired


def calls_of(message: JsonObject) -> list[JsonObject]:
    return objects(message.get("tool_calls"))


def name_and_arguments(call: JsonObject) -> tuple[str, Any]:
    function = as_object(call.get("function") or call.get("custom"))
    return str(function.get("name")), function.get("arguments", function.get("input"))


def arguments_text(arguments: Any) -> str:
    """Spell arguments that came as a JSON value. A template may print this very text."""
    return json.dumps(arguments, ensure_ascii=False)


def names_called(message: JsonObject) -> list[str]:
    return [name_and_arguments(call)[0] for call in calls_of(message)]


def looks_random(call_id: str) -> bool:
    """Some servers number their calls, and such an id tells no reply from another."""
    return bool(_LOOKS_RANDOM.search(call_id))


def continued(prefill: JsonObject, reply: JsonObject) -> JsonObject:
    """Return the one message that a reply makes with the beginning that it was given."""
    return reply | {"content": text_of(prefill) + text_of(reply)}


def _joined(message: JsonObject, spell: Callable[[JsonObject], str]) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else "".join(map(spell, objects(content)))


def _digested(part: JsonObject) -> str:
    """A tree keeps a key for each copy of a message, and an image is megabytes of text."""
    return medium_key(part) if kind_of(part) else _text(part)


def _id(*place: Any) -> str:
    """Mistral's templates take only nine letters and digits."""
    return sha256_of(json.dumps(place, sort_keys=True).encode())[:9]


def _text(part: JsonObject) -> str:
    text = part.get("text")
    return text if isinstance(text, str) else json.dumps(part, sort_keys=True)


def _thought(reply: JsonObject) -> str:
    return reasoning_in(reply).removeprefix("<think>").strip()


def _signature(call: JsonObject, *, respelled: bool) -> str:
    name, arguments = name_and_arguments(call)
    is_text = isinstance(arguments, str)
    with suppress(ValueError, RecursionError):
        if respelled or not is_text:
            value = jsonio.loads(arguments or "{}") if is_text else arguments
            arguments = json.dumps(_whole_numbers(value), sort_keys=respelled)
    return f"{name} {arguments}"


def _whole_numbers(value: Any) -> Any:
    """JavaScript agents send `5000.0` back as `5000`."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
