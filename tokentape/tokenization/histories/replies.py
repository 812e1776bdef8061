"""Recognizing captured replies among the messages of a later request."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import answer_of, call_signature, calls_of, text_of
from tokentape.tokenization.histories.tree import Sample


class Replies:
    def __init__(self, sources: Iterable[Sample]) -> None:
        self._asked: dict[Sample, list[JsonObject]] = {}
        self._by_gist = defaultdict(list)
        for source in sources:
            self._by_gist[_gist(source.generation.message)].append(source)

    def find(self, last: Sample, known: Mapping[int, Sample]) -> dict[int, Sample]:
        """Add to `known` the replies of which the last request holds only a copy."""
        messages = objects(last.chat_request.get("messages"))
        found = dict(known)
        for index, message in enumerate(messages):
            if message.get("role") == "assistant" and index not in known:
                candidates = self._by_gist.get(_gist(message), [])
                copied = (s for s in candidates if self._is_copied(s, last, messages, index))
                found |= {index: source} if (source := next(copied, None)) else {}
        return found

    def _is_copied(
        self, source: Sample, last: Sample, messages: list[JsonObject], index: int
    ) -> bool:
        """Equal text proves nothing by itself, since a caller can write it too."""
        exchange = source.exchange
        if exchange is last.exchange:
            return source.message_index == index < last.message_index
        if exchange.started_at > last.exchange.started_at:
            return False
        call_ids = [call.get("id") for call in calls_of(source.generation.message)]
        if any(call_ids) and call_ids == [call.get("id") for call in calls_of(messages[index])]:
            return True
        if source not in self._asked:
            self._asked[source] = objects(source.chat_request.get("messages"))
        asked = self._asked[source]
        return 0 < len(asked) == index and text_of(asked[-1]) == text_of(messages[index - 1])


def first_appearances(replies: Mapping[int, Sample]) -> dict[int, str]:
    """Return the exchange that brought each message: the one that gave the next reply."""
    exchange_ids: dict[int, str] = {}
    for index in sorted(replies):
        brought = range(len(exchange_ids), index + 1)
        exchange_ids |= dict.fromkeys(brought, replies[index].exchange.id)
    return exchange_ids


def _gist(message: JsonObject) -> tuple[str, ...]:
    return answer_of(message).strip(), *map(call_signature, calls_of(message))
