"""Compacting a conversation: the model writes a summary, which the agent gets as one item."""

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import text_of
from tokentape.protocols.base import Previous, UntranslatableError
from tokentape.protocols.replies import Kind, Part, failure_of, first_choice, is_natural_end
from tokentape.protocols.responses.items import input_items
from tokentape.protocols.responses.output import Compaction, Item
from tokentape.protocols.responses.translation import ResponsesTranslation

_TRIGGER = "compaction_trigger"
_ASK = (
    "Summarize the conversation so far, for an assistant that will carry on from the summary "
    "alone. Keep the task and all standing instructions, what has been done and found, and what "
    "is left to do. Answer with the summary only, and call no tool."
)
_COMPACTED = ("id", "created_at", "output", "usage")


def translation(request: JsonObject, previous: Previous | None) -> ResponsesTranslation:
    is_trigger = any(item.get("type") == _TRIGGER for item in objects(request.get("input"))[-1:])
    if not is_trigger:
        return ResponsesTranslation(request, previous)
    return _Summarizing(request | {"input": request["input"][:-1]}, previous)


class _Summarizing(ResponsesTranslation):
    def __init__(self, request: JsonObject, previous: Previous | None) -> None:
        # The tools stay in the prompt, so that it still extends the conversation's last one.
        asked = {"input": [*request["input"], {"role": "user", "content": _ASK}]}
        super().__init__(request | asked | {"tool_choice": None, "text": None}, previous)
        self.has_stand_ins, self.refusal = True, None

    def events(self, chunk: JsonObject) -> bytes:
        return self._grow([], {})

    def failure(self, chat_response: JsonObject, error: str | None) -> str | None:
        """The agent drops its history for the summary, so nothing less than a whole one will do."""
        if failure := failure_of(chat_response, error):
            return failure
        if not is_natural_end(chat_response):
            return "The model's summary was cut short."
        message = as_object(first_choice(chat_response).get("message"))
        is_summary = _summary(chat_response) and not message.get("tool_calls")
        return None if is_summary else "The model wrote no summary."

    def _last_growth(self, chat_response: JsonObject, error: str | None) -> list[tuple[Part, str]]:
        if self.failure(chat_response, error):
            return []
        return [(Part(Kind.TEXT, [_summary(chat_response)]), "")]

    def _item_for(self, part: Part, index: int, response_id: str) -> Item:
        return Compaction(part, index, response_id)


class CompactTranslation(_Summarizing):
    """`POST /responses/compact`, which has no stream."""

    def __init__(self, request: JsonObject, previous: Previous | None) -> None:
        if not request.get("model"):
            raise UntranslatableError("model is required.")
        if request.get("stream"):
            raise UntranslatableError("stream must be false: a compaction is not streamed.")
        items = request.get("input") if isinstance(request.get("input"), list) else None
        items = items or input_items(request)
        if not (items or previous):
            raise UntranslatableError("input holds no message.")
        super().__init__(request | {"input": items}, previous)

    def response(self, chat_response: JsonObject, error: str | None) -> JsonObject:
        response = super().response(chat_response, error)
        return {key: response[key] for key in _COMPACTED} | {"object": "response.compaction"}


def _summary(chat_response: JsonObject) -> str:
    return text_of(as_object(first_choice(chat_response).get("message"))).strip()
