"""What each engine does to a request before its chat template sees it."""

from dataclasses import dataclass
from typing import Any

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.marked import join, relabelled
from tokentape.model.messages import SYSTEM_ROLES
from tokentape.model.record import SpanKind
from tokentape.tokenization.templates.conversation import texts_of
from tokentape.tokenization.templates.jinja import loops_over_content, writes_json_text

_BILLING_HEADER = "x-anthropic-billing-header"
_FUNCTION_FIELDS = ("name", "description", "parameters")
_FUNCTION_SWITCHES = ("strict", "defer_loading")


@dataclass(frozen=True)
class Mirror:
    """No engine: the request as `apply_chat_template` would take it."""

    separator = "\n"
    appends_prefill = False
    """Whether a message to be continued skips the template, and follows the generation prompt."""

    def expects_parts(self, template: str) -> bool:
        return not template or loops_over_content(template)

    def parses_arguments(self, template: str) -> bool:
        return not writes_json_text(template)

    def messages(self, messages: list[JsonObject], template: str, parts: bool) -> list[JsonObject]:
        """Prepare marked messages. `template` is empty for a native encoder."""
        return [
            _reasoning_as(m, "reasoning_content", "thinking") | self._content(m, parts)
            for m in messages
        ]

    def tools(self, request: JsonObject) -> list[JsonObject] | None:
        return objects(request.get("tools")) or None

    def arguments(self, request: JsonObject) -> JsonObject:
        return _set(request, "reasoning_effort") | as_object(request.get("chat_template_kwargs"))

    def last_message(self, message: JsonObject) -> JsonObject:
        """Prepare the message before the generation prompt."""
        return message

    def _content(self, message: JsonObject, parts: bool) -> JsonObject:
        keeps = parts and message["role"] != "tool" and isinstance(message["content"], list)
        return {} if keeps else {"content": join(self.separator, texts_of(message))}


class _Engine(Mirror):
    def parses_arguments(self, template: str) -> bool:
        return True


class Vllm(_Engine):
    def messages(self, messages: list[JsonObject], template: str, parts: bool) -> list[JsonObject]:
        prepared = []
        for message in messages:
            texts = texts_of(message)
            if message["role"] == "system":
                texts = _without_billing_header(texts)
            message = message | {"content": [{"type": "text", "text": text} for text in texts]}
            spelled = _reasoning_as(message, "reasoning", "reasoning_content", "thinking")
            prepared.append(spelled | self._content(message, parts))
        knows_developer = not template or '"developer"' in template or "'developer'" in template
        if knows_developer or all(message["role"] != "developer" for message in prepared):
            return prepared
        return _with_one_system_message(prepared)

    def tools(self, request: JsonObject) -> list[JsonObject] | None:
        if request.get("tools") is None:
            return None
        return [_dumped(tool, _FUNCTION_FIELDS) for tool in objects(request["tools"])]

    def arguments(self, request: JsonObject) -> JsonObject:
        effort = request.get("reasoning_effort")
        implied = {} if effort is None else {"enable_thinking": effort != "none"}
        given = as_object(request.get("chat_template_kwargs"))
        return implied | _set(given, *given) | _set(request, "reasoning_effort", "documents")


class Sglang(_Engine):
    separator = " "
    appends_prefill = True

    def expects_parts(self, template: str) -> bool:
        is_multimodal = any(word in template for word in ("image", "audio", "video", "vision"))
        return is_multimodal or loops_over_content(template)

    def messages(self, messages: list[JsonObject], template: str, parts: bool) -> list[JsonObject]:
        return [_reasoning_as(m, "reasoning_content") | self._content(m, parts) for m in messages]

    def tools(self, request: JsonObject) -> list[JsonObject] | None:
        choice = request.get("tool_choice")
        chosen = as_object(as_object(choice).get("function")).get("name")
        tools = [
            _dumped(tool, (*as_object(tool.get("function")), "description", *_FUNCTION_FIELDS))
            for tool in objects(request.get("tools"))
        ]
        kept = [t for t in tools if choice != "none" and chosen in (None, t["function"]["name"])]
        return kept or None

    def arguments(self, request: JsonObject) -> JsonObject:
        reasoning, thinking = as_object(request.get("reasoning")), request.get("thinking")
        effort = reasoning.get("effort") or request.get("reasoning_effort")
        thinks = (reasoning.get("enabled") or None) if effort is None else effort != "none"
        if isinstance(thinking, dict):
            thinks = thinking.get("type") != "disabled"
        implied = {} if thinks is None else {"thinking": thinks, "enable_thinking": thinks}
        return implied | super().arguments(request | {"reasoning_effort": effort})

    def last_message(self, message: JsonObject) -> JsonObject:
        is_text = message["role"] == "assistant" and isinstance(message["content"], str)
        if is_text and "reasoning_content" not in message:
            return {"role": "user", "content": relabelled(message["content"], SpanKind.USER)}
        return message


MIRRORS = {"vllm": Vllm(), "sglang": Sglang()}


def mirror_of(engine: str | None) -> Mirror:
    return MIRRORS.get(str(engine), Mirror())


def _set(values: JsonObject, *names: str) -> JsonObject:
    return {name: values[name] for name in names if values.get(name) is not None}


def _reasoning_as(message: JsonObject, *names: str) -> JsonObject:
    if "reasoning" not in message:
        return message
    others = {key: value for key, value in message.items() if key != "reasoning"}
    return others | dict.fromkeys(names, message["reasoning"])


def _dumped(tool: JsonObject, order: tuple[Any, ...]) -> JsonObject:
    """Return a tool as an engine's request model writes it out again."""
    function = as_object(tool.get("function"))
    known = {name: function.get(name) for name in _FUNCTION_FIELDS}
    known |= _set(tool, "defer_loading") | _set(function, *_FUNCTION_SWITCHES)
    ordered = {name: known[name] for name in (*order, *_FUNCTION_SWITCHES) if name in known}
    return {"type": "function", "function": ordered} | _set(tool, "defer_loading")


def _without_billing_header(texts: list[str]) -> list[str]:
    return [
        text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
        for text in texts
        if not text.startswith(_BILLING_HEADER) or text.partition("\n")[2]
    ]


def _with_one_system_message(messages: list[JsonObject]) -> list[JsonObject]:
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    if others == messages[1:]:
        return [messages[0] | {"role": "system"}, *others]
    texts = [join("\n", texts_of(m)) for m in messages if m["role"] in SYSTEM_ROLES]
    return [{"role": "system", "content": join("\n\n", filter(None, texts))}, *others]
