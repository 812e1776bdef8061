"""OpenAI Chat Completions."""

from typing import Any

import zstandard

from tokentape.model import jsonio
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.base import Wire
from tokentape.protocols.choices import ChoicesAssembler, choice_count, error_body

SENT_WHOLE = frozenset({"role", "id", "type", "format"})
"""Some servers repeat these in every fragment; all other strings arrive in pieces."""

_WORTH_PACKING = 128


class _Pieces(list[str]):
    """A string that is still arriving."""


class _Calls(dict[int, JsonObject]):
    """Tool calls that are still arriving, by index."""


class ChatAssembler(ChoicesAssembler):
    def __init__(self, request: JsonObject) -> None:
        super().__init__(choice_count(request))
        self._packed: dict[int, list[bytes]] = {}

    def add(self, event: JsonObject) -> None:
        super().add(event)
        self._pack_logprobs()

    def response(self) -> JsonObject:
        return super().response() | {"object": "chat.completion"}

    def _pack_logprobs(self) -> None:
        """As objects they take many times the memory, and thousands of long streams are open."""
        for index, choice in self._choices.items():
            entries = as_object(choice.get("logprobs")).get("content")
            if isinstance(entries, list) and len(entries) >= _WORTH_PACKING:
                packed = zstandard.compress(jsonio.dumps(entries), level=1)
                # Copied, since zstandard leaves the input's size reserved behind what it returns.
                self._packed.setdefault(index, []).append(bytes(memoryview(packed)))
                entries.clear()

    def _merge_field(self, choice: JsonObject, key: str, value: Any) -> None:
        if key == "delta":
            _merge_delta(choice.setdefault("message", {}), value)
        else:
            choice[key] = value

    def _complete(self, index: int, choice: JsonObject) -> JsonObject:
        message = {"role": "assistant", "content": None} | _joined(choice.get("message", {}))
        message["role"] = message["role"] or "assistant"
        if message.get("tool_calls"):
            message["content"] = message["content"] or None
        if index in self._packed and isinstance(logprobs := choice["logprobs"], dict):
            lists = map(jsonio.loads, map(zstandard.decompress, self._packed[index]))
            entries = [entry for part in lists for entry in part]
            choice["logprobs"] = logprobs | {"content": entries + (logprobs.get("content") or [])}
        return super()._complete(index, choice | {"message": message})


def _merge_delta(target: JsonObject, delta: JsonObject) -> None:
    for key, value in delta.items():
        held = target.get(key)
        if value is None:
            target.setdefault(key)
        elif key in SENT_WHOLE:
            target[key] = held or value
        elif isinstance(value, str):
            if held is None:
                target[key] = _Pieces([value])
            elif key != "name" or held != [value]:
                held.append(value)
        elif key == "tool_calls":
            target[key] = _merge_calls(held or _Calls(), objects(value))
        elif isinstance(value, dict):
            target[key] = held or {}
            _merge_delta(target[key], value)
        else:
            target[key] = (held or []) + value if isinstance(value, list) else value


def _merge_calls(calls: _Calls, fragments: list[JsonObject]) -> _Calls:
    for fragment in fragments:
        index = fragment.get("index")
        if not isinstance(index, int):
            # Without an index, a new id starts a new call.
            last = max(calls, default=-1)
            is_new = last < 0 or fragment.get("id") not in (None, "", calls[last].get("id"))
            index = last + is_new
        _merge_delta(calls.setdefault(index, {}), fragment)
    return calls


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, _Calls):
        return [_whole_call(_joined(value[index])) for index in sorted(value)]
    if isinstance(value, dict):
        return {key: _joined(item) for key, item in value.items()}
    return value


def _whole_call(call: JsonObject) -> JsonObject:
    call.pop("index", None)
    if isinstance(function := call.get("function"), dict):
        call["type"] = call.get("type") or "function"
        function["arguments"] = function.get("arguments") or ""
    return call


CHAT = Wire(Protocol.CHAT, "/chat/completions", ChatAssembler, error_body)
