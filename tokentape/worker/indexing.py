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
from tokentape.engines.samples import Sample, samples_of
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, Protocol
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import calls_of, name_and_arguments, names_called, reasoning_of
from tokentape.model.names import column_text
from tokentape.model.terms import BREAK, changed_part, fold, terms_of
from tokentape.worker.builder import BuildError

logger = logging.getLogger(__name__)

_READ_TOGETHER = 8
_BATCH_SECONDS = 0.25
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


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
            found.add(sample)
    return [*found.terms, *sorted(found.tags)]


class _Terms:
    """Takes each text once. Of one that replaces another in its place, it takes what changed."""

    def __init__(self) -> None:
        self.terms: list[str] = []
        self.tags: set[str] = set()
        self._seen: set[str] = set()
        self._sent: dict[str | None, list[Any]] = {}
        self._in_place: dict[Hashable, str] = {}
        self._fold = cache(fold)  # By the line, for a prompt that is one growing text.

    def add(self, sample: Sample) -> None:
        thread = sample.exchange.thread
        is_ids = sample.is_raw and not isinstance(sample.raw_prompt, str)
        messages, before = [] if is_ids else sample.messages, self._sent.get(thread, [])
        # Most calls repeat the one before, with the very same objects.
        start = len(before) if before == messages[: len(before)] else 0
        self._sent[thread] = messages
        for position, message in enumerate([*messages[start:], sample.reply], start):
            self.tags.update(map(search.tool_term, names_called(as_object(message))))
            for number, text in enumerate(_texts(as_object(message))):
                if (text := text.strip()) and text not in self._seen:
                    self._seen.add(text)
                    self._add_text(_unescaped(text), (thread, position, number))

    def _add_text(self, text: str, place: Hashable) -> None:
        folded = "\n".join(map(self._fold, text.split("\n")))
        before, self._in_place[place] = self._in_place.get(place), folded
        self.terms += terms_of(changed_part(before, folded) if before else folded)
        self.terms.append(BREAK)


def _texts(message: JsonObject) -> Iterator[str]:
    content = message.get("content")
    parts = [part.get("text") or part.get("refusal") for part in objects(content)]
    for text in (content, reasoning_of(message), *parts, message.get("refusal")):
        if isinstance(text, str):
            yield text
    for name, arguments in map(name_and_arguments, calls_of(message)):
        yield name
        if arguments is not None:
            yield arguments if isinstance(arguments, str) else jsonio.dumps(arguments).decode()


def _unescaped(text: str) -> str:
    """In arguments and results that are JSON, an escape would hide a character or join a word."""
    if text[0] + text[-1] not in ("{}", "[]") or "\\" not in text:
        return text
    try:
        jsonio.loads(text)
    except ValueError:
        return text
    return _ESCAPES.sub(lambda run: jsonio.loads(f'"{run[0]}"'), text)


def _request_tags(call: Exchange) -> Iterator[str]:
    # Where nothing else reads the agent's own body, it is not kept parsed.
    request = as_object(
        jsonio.load_object(call.request_body.raw) if call.chat_body else call.request
    )
    metadata = as_object(request.get("metadata"))
    yield from (search.metadata_term(*item) for item in metadata.items())
    own = metadata.get("user_id") if call.protocol is Protocol.MESSAGES else request.get("user")
    users = (own, request.get("safety_identifier"))
    yield from (search.user_term(user) for user in users if user is not None)


def _rows(call: Exchange) -> list[JsonObject]:
    def count(ids: Any, *names: str) -> int | None:
        if ids is not None:
            return len(ids)
        # The usage is of the whole call.
        usage = (
            as_object(as_object(call.response).get("usage")) if len(call.generations) == 1 else {}
        )
        counts = [n for name in names if type(n := usage.get(name)) is int and n >= 0]
        return sum(counts) if counts and sum(counts) < 1 << 31 else None

    # Messages counts apart what came from the cache or went into it.
    read = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    is_chat = call.protocol in (Protocol.CHAT, Protocol.COMPLETIONS)
    prompt, written = (
        (("prompt_tokens",), "completion_tokens") if is_chat else (read, "output_tokens")
    )
    return [
        {
            "ordinal": ordinal,
            "prompt_tokens": count(generation.prompt_token_ids, *prompt),
            "completion_tokens": count(generation.token_ids, written),
            "finish_reason": column_text(generation.finish_reason),
            "first_byte_at": call.first_byte_at,
        }
        for ordinal, generation in enumerate(sorted(call.generations, key=lambda g: g.index))
    ]
