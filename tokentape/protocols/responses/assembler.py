"""Rebuilding a Responses stream that is relayed untouched.

The last event holds the whole response. The items are collected all the same, for a stream that
breaks off and for servers whose last event leaves them out.
"""

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.choices import error_message

_LAST_EVENTS = frozenset({"response.completed", "response.incomplete", "response.failed"})
# For each delta: the item's list of parts and their type, if it has such a list, and the field.
_DELTAS = {
    "response.output_text.delta": ("content", "output_text", "text"),
    "response.refusal.delta": ("content", "refusal", "refusal"),
    "response.reasoning_text.delta": ("content", "reasoning_text", "text"),
    "response.reasoning_summary_text.delta": ("summary", "summary_text", "text"),
    "response.function_call_arguments.delta": ("", "", "arguments"),
    "response.custom_tool_call_input.delta": ("", "", "input"),
}


class ResponsesAssembler:
    def __init__(self, request: JsonObject) -> None:
        self.finished = False
        self.error: str | None = None
        self._response: JsonObject = {}
        self._items: dict[int, JsonObject] = {}
        self._arriving: dict[int, dict[tuple[str, int], list[str]]] = {}

    def add(self, event: JsonObject) -> None:
        kind, index = event.get("type"), event.get("output_index", len(self._items))
        if kind in _DELTAS:
            part = event.get("content_index") or event.get("summary_index") or 0
            self._arriving.setdefault(index, {}).setdefault((kind, part), []).append(event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._items[index] = as_object(event.get("item"))
            self._arriving.pop(index, None)
        elif isinstance(event.get("response"), dict):
            self._response |= event["response"]
            if kind in _LAST_EVENTS:
                self.finished = True
                self._response["status"] = event["response"].get("status") or kind.split(".")[1]
                self.error = self.error or failure(self._response)
        elif kind == "error" or "error" in event:
            self.error = self.error or error_message(event) or str(event.get("message") or event)

    def response(self) -> JsonObject:
        if self.finished and self._response.get("output"):
            return self._response
        return self._response | {"output": [self._item(index) for index in sorted(self._items)]}

    def _item(self, index: int) -> JsonObject:
        item = dict(self._items[index])
        for (kind, _), pieces in self._arriving.get(index, {}).items():
            parts, part_type, field = _DELTAS[kind]
            text = {field: "".join(map(str, pieces))}
            item |= (
                {parts: [*objects(item.get(parts)), {"type": part_type} | text]} if parts else text
            )
        return item


def failure(response: JsonObject) -> str | None:
    """Return why a response did not run to its end, if it did not."""
    if response.get("status") not in ("failed", "cancelled"):
        return None
    return error_message(response) or f"The response ended as {response['status']}."
