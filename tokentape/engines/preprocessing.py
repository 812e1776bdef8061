"""What an engine does to a request before its chat template sees it. Adapters subclass this."""

from typing import Any

from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects
from tokentape.model.marked import join

FUNCTION_FIELDS = ("name", "description", "parameters")
IMAGE_PART = {"type": "image"}
"""All that either engine shows a template of an image."""
_FUNCTION_SWITCHES = ("strict", "defer_loading")


class Preprocessing:
    """No engine: the request as `apply_chat_template` would take it."""

    separator = "\n"
    appends_prefill = False
    """Whether a message to be continued skips the template, and follows the generation prompt."""
    always_parses_arguments = False
    """Whether tool arguments become an object also for a template that would take their text."""
    prefers_template = False
    """Whether a model's template is used also where its family has a native encoder."""

    def expects_parts(self, template: str, loops_over_content: bool) -> bool:
        return not template or loops_over_content

    def message(self, message: JsonObject, parts: bool) -> JsonObject:
        """Prepare a marked message."""
        spelled = with_reasoning_as(message, "reasoning_content", "thinking")
        return spelled | self._content(message, parts)

    def arranged(self, messages: list[JsonObject], template: str) -> list[JsonObject]:
        """Move or merge prepared messages. `template` is empty for a native encoder."""
        return messages

    def tools(self, request: JsonObject) -> list[JsonObject] | None:
        return objects(request.get("tools")) or None

    def arguments(self, request: JsonObject) -> JsonObject:
        return fields_set(request, "reasoning_effort") | as_object(
            request.get("chat_template_kwargs")
        )

    def arguments_over(self, defaults: JsonObject | None, request: JsonObject) -> JsonObject:
        """Return the template's arguments on a server that has defaults for them."""
        return (defaults or {}) | self.arguments(request)

    def encoder_arguments(self, arguments: JsonObject) -> JsonObject:
        """Return what a native encoder is told, given what a template would be."""
        return arguments

    def last_message(self, message: JsonObject) -> JsonObject:
        """Prepare the message before the generation prompt."""
        return message

    def processor_kwargs(self, settings: JsonObject) -> JsonObject:
        """Return what the model's processor is told, of the settings that an image came with."""
        return {}

    def background(self, settings: JsonObject) -> list[int] | None:
        """Return the colour behind a transparent image, or None if its alpha is dropped."""
        return None

    def _content(self, message: JsonObject, parts: bool) -> JsonObject:
        content = message["content"]
        is_list = parts and isinstance(content, list)
        keeps = is_list and (message["role"] != "tool" or IMAGE_PART in content)
        return {} if keeps else {"content": join(self.separator, texts_of(message))}


def with_reasoning_as(message: JsonObject, *names: str) -> JsonObject:
    if "reasoning" not in message:
        return message
    others = {key: value for key, value in message.items() if key != "reasoning"}
    return others | dict.fromkeys(names, message["reasoning"])


def with_calls_as(
    message: JsonObject, outer: tuple[str, ...], inner: tuple[str, ...]
) -> JsonObject:
    """Order the keys of each call and its function as an engine does. Templates can print them."""
    if "tool_calls" not in message:
        return message
    calls = (
        call | {"function": {key: call["function"][key] for key in inner}}
        for call in message["tool_calls"]
    )
    return message | {"tool_calls": [{key: call.get(key) for key in outer} for call in calls]}


def dumped_tool(tool: JsonObject, order: tuple[Any, ...]) -> JsonObject:
    """Return a tool as an engine's request model writes it out again."""
    function = as_object(tool.get("function"))
    known = {name: function.get(name) for name in FUNCTION_FIELDS}
    known |= fields_set(tool, "defer_loading") | fields_set(function, *_FUNCTION_SWITCHES)
    ordered = {name: known[name] for name in (*order, *_FUNCTION_SWITCHES) if name in known}
    return {"type": "function", "function": ordered} | fields_set(tool, "defer_loading")


def parts_of(message: JsonObject) -> list[JsonObject]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def texts_of(message: JsonObject) -> list[str]:
    return [part["text"] for part in parts_of(message) if "text" in part]
