"""From a trajectory's exchanges to what it is found by, and to its rows in `generations`."""

import logging
import re
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from tokentape.capture_store import queries, search
from tokentape.capture_store.database import Database, StoreError, batches, revision_of
from tokentape.capture_store.search import Entry
from tokentape.engines.samples import COUNTS, Sample, samples_of
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, Protocol
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.model.messages import REASONING_FIELDS, calls_of, name_and_arguments
from tokentape.model.names import column_text
from tokentape.model.terms import BREAK, changed_part, fold, terms_of
from tokentape.protocols.completions import prompts_of
from tokentape.worker.builder import BuildError

logger = logging.getLogger(__name__)

_READ_TOGETHER = 8
_BATCH_SECONDS = 0.25
_ESCAPES = re.compile(f"(?:{jsonio.ESCAPE})+")
_CODE_POINT = re.compile(r"\\u[0-9a-fA-F]{4}")
_MOST_ENCODINGS = 3
_TEXT_FIELDS = (*REASONING_FIELDS, "summary", "refusal", "output", "text", "content")
_TAGGED_FIELDS = ("metadata", "user", "safety_identifier")
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")


def make_entries(database: Database, keys: Sequence[str]) -> list[Entry]:
    """Write nothing. Stop early, so that storing the result holds the write lock only briefly."""
    entries: list[Entry] = []
    deadline = time.monotonic() + _BATCH_SECONDS
    try:
        for part in batches(keys, _READ_TOGETHER):
            with database.reading() as connection:
                revision, stored = (
                    revision_of(connection),
                    queries.fetch_exchanges(connection, part),
                )
            for key in part:
                calls = list(stored.pop(key).values())
                passages = search.to_passages(_terms(calls), is_sqlite=database.is_sqlite)
                entries.append(Entry(key, revision, passages, {c.id: _rows(c) for c in calls}))
                if time.monotonic() > deadline:
                    return entries
    except StoreError:
        raise
    except Exception as fault:
        logger.exception("A trajectory could not be read for the search index.")
        raise BuildError(f"{type(fault).__name__}: {fault}") from fault
    return entries


def _terms(calls: Iterable[Exchange]) -> list[str]:
    found = _Terms()
    for call in calls:
        found.tags.update(_request_tags(call))
        for sample in samples_of(call):
            found.add(call.thread, _asked(sample), _answered(sample))
    return [*found.terms, *sorted(found.tags)]


def _asked(sample: Sample) -> list[Any]:
    call, request = sample.exchange, sample.exchange.chat_request
    if sample.is_raw:
        # Without a reply, one sample stands for all the prompts.
        prompts = [sample.raw_prompt] if call.generations else prompts_of(request)
        return [prompt for prompt in prompts if isinstance(prompt, str)]
    if call.protocol is Protocol.CHAT or call.chat_body:
        return sample.messages
    said = request.get("messages") or request.get("input")
    system = request.get("system") or request.get("instructions")
    return [system, *(said if isinstance(said, list) else [said])]


def _answered(sample: Sample) -> list[Any]:
    if sample.is_raw or sample.was_served_as_chat:
        return [sample.reply]
    # The reply as Chat lacks what the server's own tools were asked, and what they answered.
    response = as_object(sample.exchange.response)
    return [sample.reply, response.get("output") or response.get("content")]


class _Terms:
    """Takes each text once. Of one that replaces another in its place, it takes what changed."""

    def __init__(self) -> None:
        self.terms: list[str] = []
        self.tags: set[str] = set()
        self._seen: set[str] = set()
        self._sent: dict[str | None, list[Any]] = {}
        self._in_place: dict[Hashable, str] = {}
        self._fold = cache(fold)  # By the line, for a prompt that is one growing text.

    def add(self, thread: str | None, asked: list[Any], answered: list[Any]) -> None:
        before, self._sent[thread] = self._sent.get(thread, []), asked
        # Most calls repeat the one before, with the very same objects.
        start = len(before) if before == asked[: len(before)] else 0
        for position, message in enumerate([*asked[start:], *answered], start):
            for number, text in enumerate(self._texts(message)):
                if (text := text.strip()) and text not in self._seen:
                    self._seen.add(text)
                    for depth, reading in enumerate(_readings(text)):
                        self._add_text(reading, (thread, position, number, depth))

    def _texts(self, message: Any) -> Iterator[str]:
        """Take a message, a block or an item of any protocol, and note the tools that it calls."""
        waiting = [message]
        while waiting:
            if isinstance(item := waiting.pop(), str):
                yield item
            elif isinstance(item, list):
                waiting += reversed(item)
            elif isinstance(item, dict):
                waiting += (item[name] for name in _TEXT_FIELDS if name in item)
                for name, given in _calls_in(item):
                    self.tags.add(search.tool_term(name))
                    is_text = isinstance(given, str | None)
                    waiting += (given if is_text else jsonio.dumps(given).decode(), name)

    def _add_text(self, text: str, place: Hashable) -> None:
        folded = "\n".join(map(self._fold, text.split("\n")))
        before, self._in_place[place] = self._in_place.get(place), folded
        self.terms += terms_of(changed_part(before, folded) if before else folded)
        self.terms.append(BREAK)


def _calls_in(item: JsonObject) -> Iterator[tuple[str, Any]]:
    yield from map(name_and_arguments, calls_of(item))
    if isinstance(older := item.get("function_call"), dict):
        yield name_and_arguments({"function": older})
    if isinstance(kind := item.get("type"), str) and kind.endswith(("tool_use", "_call")):
        given = next((item[name] for name in _ARGUMENT_FIELDS if name in item), None)
        yield str(item.get("name") or kind.removesuffix("_call")), given


def _readings(text: str) -> Iterator[str]:
    """An escape would hide a character or join a word.

    JSON is read without them. What may only hold some, cut short or quoted, is read both ways.
    """
    has_escapes = "\\" in text and (text[0] in '{["' or _CODE_POINT.search(text))
    if not (has_escapes and jsonio.is_json(text)):
        yield text
    for _ in range(_MOST_ENCODINGS):
        if not (has_escapes and _ESCAPES.search(text)):
            return
        yield (text := _ESCAPES.sub(lambda run: jsonio.unescaped(run[0]), text))
        has_escapes = _CODE_POINT.search(text)


def _request_tags(call: Exchange) -> Iterator[str]:
    # Where nothing else reads the agent's own body, it is not kept parsed.
    request = as_object(
        jsonio.load_object(call.request_body.light) if call.chat_body else call.request
    )
    if jsonio.may_be_rounded([request.get(name) for name in _TAGGED_FIELDS]):
        request = jsonio.loads_exact(call.request_body.light)
    metadata = as_object(request.get("metadata"))
    yield from (search.metadata_term(*item) for item in metadata.items())
    own = metadata.get("user_id") if call.protocol is Protocol.MESSAGES else request.get("user")
    users = (own, request.get("safety_identifier"))
    yield from (search.user_term(user) for user in users if user is not None)


def _rows(call: Exchange) -> list[JsonObject]:
    return [
        {
            "ordinal": ordinal,
            **(dict.fromkeys(COUNTS) | Sample(call, generation).counts),
            "finish_reason": column_text(generation.finish_reason),
            "first_byte_at": call.first_byte_at,
        }
        for ordinal, generation in enumerate(sorted(call.generations, key=lambda g: g.index))
    ]
