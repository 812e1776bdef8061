"""What Chat Completions and Completions share: a stream of chunks with numbered choices."""

import sys
from contextlib import suppress
from typing import Any

from tokentape.model.jsonio import JsonObject, as_object, load_object, objects

_APPENDED = ("token_ids", "response_token_ids")


class ChoicesAssembler:
    """Merges chunks by choice index. Subclasses merge what is particular to their protocol."""

    def __init__(self, expected_choices: int) -> None:
        self.error: str | None = None
        self._expected = expected_choices
        self._envelope: JsonObject = {}
        self._choices: dict[int, JsonObject] = {}
        self._finished: set[int] = set()

    @property
    def finished(self) -> bool:
        count = len(self._finished)
        return count >= self._expected and count >= len(self._choices)

    def add(self, event: JsonObject) -> None:
        self.error = self.error or error_message(event)
        envelope = self._envelope
        for key, value in event.items():
            if type(value) is dict and key != "usage":  # An extension may come in pieces.
                envelope[key] = as_object(envelope.get(key)) | value
            elif value is not None or key not in envelope:
                envelope[key] = value
        for part in objects(event.get("choices")):
            index = part.get("index", 0)
            self._merge(self._choices.setdefault(index, {}), part)
            if part.get("finish_reason"):
                self._finished.add(index)

    def response(self) -> JsonObject:
        choices = [self._complete(index, dict(self._choices[index])) for index in self._choices]
        return self._envelope | {"choices": sorted(choices, key=lambda choice: choice["index"])}

    def _merge(self, choice: JsonObject, part: JsonObject) -> None:
        for key, value in part.items():
            if value is None:
                choice.setdefault(key)
            elif key == "logprobs" and isinstance(value, dict):
                if not isinstance(choice.get(key), dict):
                    choice[key] = {}
                for name, entries in value.items():
                    _append(choice[key], name, entries)
            elif key in _APPENDED:
                _append(choice, key, value)
            else:
                self._merge_field(choice, key, value)

    def _merge_field(self, choice: JsonObject, key: str, value: Any) -> None:
        choice[key] = value

    def _complete(self, index: int, choice: JsonObject) -> JsonObject:
        return {"index": index, "finish_reason": None} | choice


def _append(target: JsonObject, key: str, items: Any) -> None:
    held = target.get(key)
    if held is None:
        target[key] = list(items) if isinstance(items, list) else items
    elif isinstance(held, list) and items is not None:
        # A value of the wrong type is kept, so that the evidence check finds it.
        held.extend(items if isinstance(items, list) else [[items]])


def choice_count(request: JsonObject) -> int:
    """Return `n`: how many choices the request wants for each prompt."""
    return as_count(request.get("n"))


def as_count(given: Any) -> int:
    """Engines take "4" and 4.0 for 4. What is no number counts as 1."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = float(given)
    return int(min(max(1, given), sys.maxsize)) if isinstance(given, int | float) else 1


def output_limit_of(request: JsonObject) -> Any:
    """Return the limit on a Chat reply's tokens. Of its two names, the newer one counts."""
    limit = request.get("max_completion_tokens")
    return request.get("max_tokens") if limit is None else limit


def error_message(body: JsonObject) -> str | None:
    """Return the message of an error body or event, nested as OpenAI's or flat as SGLang's."""
    error = body if body.get("object") == "error" else body.get("error")
    if not error:
        return None
    return str(error.get("message") or error if isinstance(error, dict) else error)


def error_body(status: int, code: str, message: str) -> JsonObject:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_code(body: JsonObject) -> Any:
    """Return an error's code, in either shape. Inside a stream, it may be an HTTP status."""
    return (as_object(body.get("error")) or body).get("code")


def failure_cause(status: int, body: bytes) -> str:
    """Return what a failed response says, or else its status."""
    return error_message(load_object(body) or {}) or f"HTTP {status}"
