"""Exchange bodies in SQL, each stored as patches against an earlier exchange."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa
from cachetools import LRUCache
from sqlalchemy import Connection

from tokentape.capture_store.bulk import among
from tokentape.capture_store.database import Database, batches
from tokentape.capture_store.encoding import codec
from tokentape.capture_store.encoding.sections import (
    Sections,
    apply_patch,
    as_edit,
    compress,
    decompress,
    make_patch,
    pack,
    rewritten_bytes,
    size_of,
    stands_alone,
    unpack,
)
from tokentape.capture_store.schema import exchange_bodies as bodies
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import Document, JsonObject

# A chain ends where reading it would cost this many times the exchange's own size. A conversation
# that only grows never gets there, so it is never stored twice.
_MAX_READ_FACTOR = 16
_LINK_COST = 512
_MIN_READ_BUDGET = 1 << 18
_CACHE_BYTES = 48 << 20
_CHAIN_COSTS = sa.select(bodies.c.exchange_id, bodies.c.chain_cost).where(
    among(bodies.c.exchange_id)
)


class BodyReader:
    """Loads the rows of some exchanges and of their bases, and applies patches on demand."""

    def __init__(self, connection: Connection, exchange_ids: Sequence[str]) -> None:
        self._rows: dict[str, Any] = {}
        for ids in batches(exchange_ids):
            self._load(connection, bodies.c.exchange_id.in_(ids))
        missing = {row.base_id for row in self._rows.values()} - {None, *self._rows}
        for ids in batches(list(missing)):
            self._load(connection, bodies.c.exchange_id.in_(_with_bases(ids)))
        self._patches = {key: unpack(row.patches) for key, row in self._rows.items()}
        self._latest: dict[str, tuple[str, bytes]] = {}

    def exchanges(self, exchange_ids: Sequence[str]) -> list[Exchange]:
        arrays = {name: self._shared(exchange_ids, name) for name in codec.RESENT_ARRAYS}
        # Parsed requests live as long as these exchanges do, and only for those based on them.
        bases = {self._rows[key].base_id for key in exchange_ids}
        grown = partial(self._grown, {}, bases)
        found = []
        for key in exchange_ids:
            sections: dict[str, codec.Buffer] = {**unpack(decompress(self._rows[key].own))}
            sections |= {name: views[key] for name, views in arrays.items() if key in views}
            documents = {
                name: Document(partial(self._section, key, name), partial(grown, key, name))
                for name in codec.DOCUMENTS
                if name in self._patches[key]
            }
            found.append(codec.from_sections(sections, documents))
        return found

    def resent(self, exchange_id: str) -> Sections:
        return {name: self._section(exchange_id, name) for name in self._patches[exchange_id]}

    def _load(self, connection: Connection, condition: sa.ColumnElement[bool]) -> None:
        rows = connection.execute(bodies.select().where(condition))
        self._rows |= {row.exchange_id: row for row in rows}

    def _section(self, exchange_id: str, name: str) -> bytes:
        # Readers go oldest first, so the last result is usually the next one's base.
        known_id, known = self._latest.get(name, ("", b""))
        patches = []
        key = exchange_id
        while key != known_id:
            patches.append(self._patches[key][name])
            if stands_alone(patches[-1]):
                known = b""
                break
            key = self._rows[key].base_id
        buffer = bytearray(known)
        for patch in reversed(patches):
            apply_patch(buffer, patch)
        self._latest[name] = (exchange_id, data := bytes(buffer))
        return data

    def _grown(
        self,
        requests: "dict[tuple[str, str], ParsedRequest | None]",
        bases: set[str],
        exchange_id: str,
        name: str,
    ) -> JsonObject | None:
        """Parse a request. If its base was parsed before, read only what it adds to that."""
        base = requests.get((self._rows[exchange_id].base_id, name))
        edit = base and as_edit(self._patches[exchange_id][name])
        request = base.edited(*edit) if base and edit else None
        # Where earlier messages change, a plain parse is faster than finding their end.
        if base is None and exchange_id in bases:
            request = ParsedRequest.of(self._section(exchange_id, name))
        requests[exchange_id, name] = request
        return request.value if request else None

    def _shared(self, exchange_ids: Sequence[str], name: str) -> dict[str, memoryview]:
        """Return one section of each exchange. Those that only grow share their memory."""
        places: dict[str, tuple[bytearray, int]] = {}
        for key in (key for key in exchange_ids if name in self._patches[key]):
            patch, base = self._patches[key][name], places.get(self._rows[key].base_id)
            if base is None:
                buffer = bytearray(self._section(key, name))
            else:
                buffer, size = base
                edit = as_edit(patch)
                if edit and edit[0] == size == len(buffer):
                    buffer += edit[1]
                else:
                    apply_patch(buffer := buffer[:size], patch)
            places[key] = (buffer, len(buffer))
        return {key: memoryview(data)[:size].toreadonly() for key, (data, size) in places.items()}


class BodyWriter:
    """Remembers the newest exchange of recent conversations, as the base of their next one."""

    def __init__(self) -> None:
        self._recent: LRUCache[str, Sections] = LRUCache(_CACHE_BYTES, size_of)

    def resent(self, database: Database, exchange_id: str) -> Sections | None:
        """Return a stored exchange's sections, and keep them for the one that is based on it."""
        if exchange_id in self._recent:
            return self._recent[exchange_id]
        with database.reading() as connection:
            if not _chain_costs(connection, [exchange_id]):
                return None
            sections = BodyReader(connection, [exchange_id]).resent(exchange_id)
        with suppress(ValueError):
            self._recent[exchange_id] = sections
        return sections

    def encode(
        self, connection: Connection, based: Sequence[tuple[Exchange, str | None]]
    ) -> list[dict[str, Any]]:
        """Return each exchange's row. Its base is stored already or comes before it."""
        bases = {base for _, base in based if base}
        costs = _chain_costs(connection, bases - {exchange.id for exchange, _ in based})
        fresh = {key: self._recent.pop(key) for key in costs if key in self._recent}
        reader = BodyReader(connection, list(costs.keys() - fresh))
        rows = []
        for exchange, base_id in based:
            own = codec.to_sections(exchange)
            resent = {name: own.pop(name) for name in codec.RESENT if name in own}
            row = None
            if base_id in costs:
                base = fresh.get(base_id) or reader.resent(base_id)
                row = _patched(resent, base_id, base, costs[base_id])
            row = row or _whole(resent)
            rows.append(row | {"exchange_id": exchange.id, "own": compress(pack(own))})
            fresh[exchange.id], costs[exchange.id] = resent, row["chain_cost"]
        for key in fresh.keys() - bases:
            with suppress(ValueError):  # It is larger than the whole cache.
                self._recent[key] = fresh[key]
        return rows


def lack_a_base(connection: Connection, rows: Sequence[dict[str, Any]]) -> bool:
    """Whether a base has been deleted since these rows were encoded."""
    bases = {row["base_id"] for row in rows} - {None, *(row["exchange_id"] for row in rows)}
    return len(_chain_costs(connection, bases)) < len(bases)


def detach_dependents(connection: Connection, doomed: sa.Select[Any]) -> None:
    """Store whole every exchange that is to survive the deletion of its base."""
    query = sa.select(bodies.c.exchange_id).where(
        bodies.c.base_id.in_(doomed), bodies.c.exchange_id.not_in(doomed)
    )
    for key in connection.execute(query).scalars().all():
        whole = _whole(BodyReader(connection, [key]).resent(key))
        connection.execute(bodies.update().where(bodies.c.exchange_id == key).values(whole))


def _patched(new: Sections, base_id: str, base: Sections, cost: int) -> dict[str, Any] | None:
    patches = {name: make_patch(base.get(name, b""), data) for name, data in new.items()}
    # Copying from a dictionary is much faster than decoding new text.
    cost += _LINK_COST + sum(
        len(patch) + rewritten_bytes(patch, len(new[name])) // 16 for name, patch in patches.items()
    )
    if cost > max(_MAX_READ_FACTOR * size_of(new), _MIN_READ_BUDGET):
        return None
    return {"base_id": base_id, "chain_cost": cost, "patches": pack(patches)}


def _whole(sections: Sections) -> dict[str, Any]:
    patches = pack({name: make_patch(b"", data) for name, data in sections.items()})
    return {"base_id": None, "chain_cost": len(patches), "patches": patches}


def _chain_costs(connection: Connection, ids: Collection[str]) -> dict[str, int]:
    rows = connection.execute(_CHAIN_COSTS, {"keys": ids}).all() if ids else []
    return {row[0]: row[1] for row in rows}


def _with_bases(exchange_ids: Sequence[str]) -> sa.Select[Any]:
    link = sa.select(bodies.c.exchange_id, bodies.c.base_id)
    chain = link.where(bodies.c.exchange_id.in_(exchange_ids)).cte(recursive=True)
    chain = chain.union(link.join(chain, bodies.c.exchange_id == chain.c.base_id))
    return sa.select(chain.c.exchange_id)


_MESSAGES = re.compile(rb'"messages"\s*:\s*\[')
_FIND_END = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    """A parsed body, and where its list of messages closes.

    A request that only adds messages is parsed from there, without reading the earlier ones again.
    The two values share those, so comparing them is cheap as well.
    """

    value: JsonObject
    before: JsonObject
    """The fields that precede the list."""
    closes_at: int
    rest: bytes
    """The body from there on."""

    @classmethod
    def of(cls, raw: bytes) -> "ParsedRequest | None":
        """Return None for a body of any other shape."""
        found = _MESSAGES.search(raw)
        # This parses only if the match is a key of the outermost object.
        before = found and jsonio.load_object(raw[: found.end()] + b"]}")
        if not (found and before and before.get("messages") == []):
            return None
        request = cls({}, before, found.end(), b"")._parsed(b"[", raw[found.end() :])
        return request if request and request.value["messages"] else None

    def edited(self, head: int, added: bytes, tail: int) -> "ParsedRequest | None":
        """Put `added` between the first `head` and the last `tail` bytes.

        Return None if that touches an earlier message.
        """
        if head < self.closes_at:
            return None
        kept = self.rest[len(self.rest) - tail :]
        return self._parsed(b"[{}", self.rest[: head - self.closes_at] + added + kept)

    def _parsed(self, stand_in: bytes, rest: bytes) -> "ParsedRequest | None":
        """Parse what follows the known messages, for which `stand_in` opens the list."""
        try:
            text = (stand_in + rest).decode()
            size = len(text[: _FIND_END(text)[1]].encode()) - len(stand_in)
            added = jsonio.loads(stand_in + rest[:size])[stand_in.count(b"{") :]
            after = jsonio.loads(b'{"messages":0' + rest[size:])
        except (ValueError, RecursionError):
            return None
        if after["messages"] != 0:
            return None  # The key is there twice.
        value = self.before | after | {"messages": self.value.get("messages", []) + added}
        return ParsedRequest(value, self.before, self.closes_at + size - 1, rest[size - 1 :])
