"""Chat's logprobs, which cover every token, as those of each piece of text in a response."""

from tokentape.model.jsonio import JsonObject, as_object, objects, text_bytes
from tokentape.protocols.replies import Kind, first_choice


class Scores:
    """Holds the tokens that no piece has claimed yet, since a parser may send their text later."""

    def __init__(self) -> None:
        self._waiting: list[JsonObject] = []

    def add(self, body: JsonObject) -> None:
        entries = objects(as_object(first_choice(body).get("logprobs")).get("content"))
        self._waiting += [
            _score(entry) | {"top_logprobs": list(map(_score, objects(entry.get("top_logprobs"))))}
            for entry in entries
        ]

    def claim(self, kind: Kind, text: str) -> list[JsonObject]:
        """Return the tokens that spell `text`, and drop the markup that came before them."""
        waiting, wanted = self._waiting, text_bytes(text)
        spellings = [_spelling(entry) for entry in waiting]
        start = b"".join(spellings).find(wanted)
        if start < 0:
            # The engine's spelling is lossy. Reasoning leaves its tokens for the text to pass over.
            self._waiting = waiting if kind is Kind.REASONING else []
            return waiting
        first = last = position = 0
        for spelling in spellings:
            last += position < start + len(wanted)
            position += len(spelling)
            first += position <= start
        self._waiting = waiting[last:]
        return waiting[first:last]


def _score(entry: JsonObject) -> JsonObject:
    spelling = entry.get("bytes") or []
    return {"token": entry.get("token"), "logprob": entry.get("logprob"), "bytes": spelling}


def _spelling(score: JsonObject) -> bytes:
    return bytes(score["bytes"]) or text_bytes(score["token"] or "")
