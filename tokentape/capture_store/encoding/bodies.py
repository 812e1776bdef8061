"""Exchange bodies in SQL, each stored as patches against an earlier exchange.

Their images are cut out and stored apart. An exchange that has any lists their hashes in a section.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from cachetools import LRUCache
from sqlalchemy import Connection

from tokentape.capture_store.bulk import among
from tokentape.capture_store.database import Database, batches
from tokentape.capture_store.encoding import codec
from tokentape.capture_store.encoding.cutouts import Cutter, Paster, decode
from tokentape.capture_store.encoding.own import (
    decode_own,
    encode_own,
    is_primed_by_base,
    primer_of,
)
from tokentape.capture_store.encoding.parsed_request import ParsedRequest
from tokentape.capture_store.encoding.sections import (
    Sections,
    apply_patch,
    as_edit,
    make_patch,
    pack,
    rewritten_bytes,
    size_of,
    stands_alone,
    unpack,
)
from tokentape.capture_store.images import Use, add_uses, find_images
from tokentape.capture_store.schema import exchange_bodies as bodies
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import Document

# A chain ends where reading it would cost this many times the exchange's own size. A conversation
# that only grows gets there only if its evidence is far larger than its text.
_MAX_READ_FACTOR = 16
_LINK_COST = 512
_MIN_READ_BUDGET = 1 << 18
_CACHE_BYTES = 48 << 20
_IMAGES, _HASH_BYTES = "images", 32
_CHAIN_COSTS = sa.select(bodies.c.exchange_id, bodies.c.chain_cost).where(
    among(bodies.c.exchange_id)
)
_OWNS = sa.select(bodies.c.exchange_id, bodies.c.own).where(among(bodies.c.exchange_id))


class BodyReader:
    """Loads the rows of some exchanges and of their bases, and applies patches on demand."""

    def __init__(
        self, connection: Connection, exchange_ids: Sequence[str], *, with_images: bool = True
    ) -> None:
        """Without images, only `resent` can be read."""
        self._rows: dict[str, Any] = {}
        for ids in batches(exchange_ids):
            self._load(connection, bodies.c.exchange_id.in_(ids))
        missing = {row.base_id for row in self._rows.values()} - {None, *self._rows}
        for ids in batches(list(missing)):
            self._load(connection, bodies.c.exchange_id.in_(_with_bases(ids)))
        self._patches = {key: unpack(row.patches) for key, row in self._rows.items()}
        self._latest: dict[str, tuple[str, bytes]] = {}
        self._owns: dict[str, Sections] = {}
        hashes: set[bytes] = set()
        for key in exchange_ids if with_images else ():
            if _IMAGES in self._patches.get(key, ()):
                hashes.update(_hashes_in(self._section(key, _IMAGES)))
        self._paster = Paster(find_images(connection, hashes))

    def exchanges(self, exchange_ids: Sequence[str]) -> list[Exchange]:
        arrays = {name: self._shared(exchange_ids, name) for name in codec.RESENT_ARRAYS}
        # Parsed requests live as long as these exchanges do, and only for those based on them.
        bases = {self._rows[key].base_id for key in exchange_ids}
        grown = partial(self._grown, {}, bases)
        found = []
        for key in exchange_ids:
            sections: dict[str, codec.Buffer] = {**self._own(key)}
            sections |= {name: views[key] for name, views in arrays.items() if key in views}
            documents = {
                name: Document(*(partial(f, key, name) for f in (self._body, grown, self._section)))
                for name in codec.DOCUMENTS
                if name in self._patches[key]
            }
            found.append(codec.from_sections(sections, documents))
        return found

    def resent(self, exchange_id: str) -> Sections:
        """Return the sections as they are stored, with their images cut out."""
        return {name: self._section(exchange_id, name) for name in self._patches[exchange_id]}

    def _load(self, connection: Connection, condition: sa.ColumnElement[bool]) -> None:
        rows = connection.execute(bodies.select().where(condition))
        self._rows |= {row.exchange_id: row for row in rows}

    def _own(self, exchange_id: str) -> Sections:
        if exchange_id not in self._owns:
            self._owns[exchange_id] = decode_own(self._rows[exchange_id].own)
        return self._owns[exchange_id]

    def _patch(self, exchange_id: str, name: str) -> tuple[bytes, Callable[[], bytes]]:
        """Return a section's patch, and what gives its primer."""
        source = self._rows[exchange_id].base_id if is_primed_by_base(name) else exchange_id
        return self._patches[exchange_id][name], lambda: primer_of(name, self._own(source))

    def _body(self, exchange_id: str, name: str) -> bytes:
        stored = self._section(exchange_id, name)
        return self._paster.into_bytes(stored) if _IMAGES in self._patches[exchange_id] else stored

    def _section(self, exchange_id: str, name: str) -> bytes:
        # Readers go oldest first, so the last result is usually the next one's base.
        known_id, known = self._latest.get(name, ("", b""))
        patches = []
        key = exchange_id
        while key != known_id:
            patches.append(self._patch(key, name))
            if stands_alone(self._patches[key][name]):
                known = b""
                break
            key = self._rows[key].base_id
        buffer = bytearray(known)
        for patch in reversed(patches):
            apply_patch(buffer, *patch)
        self._latest[name] = (exchange_id, data := bytes(buffer))
        return data

    def _grown(
        self,
        requests: "dict[tuple[str, str], ParsedRequest | None]",
        bases: set[str],
        exchange_id: str,
        name: str,
    ) -> Any:
        """Parse a request. If its base was parsed before, read only what it adds to that."""
        base = requests.get((self._rows[exchange_id].base_id, name))
        edit = base and as_edit(*self._patch(exchange_id, name))
        is_cut = _IMAGES in self._patches[exchange_id]
        loads = self._pasted if is_cut else jsonio.loads
        request = base.edited(*edit, loads) if base and edit else None
        # Where earlier messages change, a plain parse is faster than finding their end.
        if base is None and exchange_id in bases:
            request = ParsedRequest.of(self._section(exchange_id, name), loads)
        requests[exchange_id, name] = request
        if is_cut and not request:
            with suppress(ValueError, RecursionError):
                return loads(self._section(exchange_id, name))
        return request.value if request else None

    def _pasted(self, raw: bytes) -> Any:
        return self._paster.into_value(jsonio.loads(raw))

    def _shared(self, exchange_ids: Sequence[str], name: str) -> dict[str, memoryview]:
        """Return one section of each exchange. Those that only grow share their memory."""
        places: dict[str, tuple[bytearray, int]] = {}
        for key in (key for key in exchange_ids if name in self._patches[key]):
            patch, base = self._patch(key, name), places.get(self._rows[key].base_id)
            if base is None:
                buffer = bytearray(self._section(key, name))
            else:
                buffer, size = base
                edit = as_edit(*patch)
                if edit and edit[0] == size == len(buffer):
                    buffer += edit[1]
                else:
                    apply_patch(buffer := buffer[:size], *patch)
            places[key] = (buffer, len(buffer))
        return {key: memoryview(data)[:size].toreadonly() for key, (data, size) in places.items()}


class Body(NamedTuple):
    row: dict[str, Any]
    uses: list[Use]


class BodyWriter:
    """Remembers the newest exchange of recent conversations, as the base of their next one."""

    def __init__(self) -> None:
        self._recent: LRUCache[str, Sections] = LRUCache(_CACHE_BYTES, size_of)
        self._cutter = Cutter()

    def resent(self, database: Database, exchange_id: str) -> Sections | None:
        """Return a stored exchange's sections, and keep them for the one that is based on it."""
        sections = self._recent.get(exchange_id)
        if sections and _IMAGES not in sections:
            return sections
        with database.reading() as connection:
            if not _chain_costs(connection, [exchange_id]):
                return None
            sections = sections or _resent(connection, exchange_id)
            images = find_images(connection, _hashes_in(sections.get(_IMAGES, b"")))
        with suppress(ValueError):
            self._recent[exchange_id] = sections
        bodies = sections.keys() & codec.DOCUMENTS if images else ()
        return sections | {name: Paster(images).into_bytes(sections[name]) for name in bodies}

    def encode(
        self, connection: Connection, based: Sequence[tuple[Exchange, str | None]]
    ) -> list[Body]:
        """Return each exchange's body. Its base is stored already or comes before it."""
        bases = {base for _, base in based if base}
        costs = _chain_costs(connection, bases - {exchange.id for exchange, _ in based})
        fresh = {key: self._recent.pop(key) for key in costs if key in self._recent}
        reader = BodyReader(connection, list(costs.keys() - fresh), with_images=False)
        owns = _owns(connection, costs.keys())
        encoded = []
        for exchange, base_id in based:
            own = codec.to_sections(exchange)
            resent, texts = self._cutter.cut({n: own.pop(n) for n in codec.DOCUMENTS if n in own})
            resent |= {name: own.pop(name) for name in codec.RESENT_ARRAYS if name in own}
            resent |= {_IMAGES: b"".join(texts)} if texts else {}
            primers = {n: primer_of(n, own) for n in resent if not is_primed_by_base(n)}
            row = None
            if base_id in costs:
                base = fresh.get(base_id) or reader.resent(base_id)
                of_base = {n: primer_of(n, owns[base_id]) for n in resent.keys() - primers}
                if row := _patched(resent, base_id, base, costs[base_id], primers | of_base):
                    inherited = set(_hashes_in(base.get(_IMAGES, b"")))
                    texts = {key: text for key, text in texts.items() if key not in inherited}
            row = row or _whole(resent, primers)
            row |= {"exchange_id": exchange.id, "own": encode_own(own)}
            row["chain_cost"] += len(row["own"])  # Later ones read it for their primers.
            if exchange.id in bases:
                owns[exchange.id] = own
            uses = [Use(exchange.id, key, partial(decode, text)) for key, text in texts.items()]
            encoded.append(Body(row, uses))
            fresh[exchange.id], costs[exchange.id] = resent, row["chain_cost"]
        for key in fresh.keys() - bases:
            with suppress(ValueError):  # It is larger than the whole cache.
                self._recent[key] = fresh[key]
        return encoded

    def forget(self, exchange_ids: Collection[str]) -> None:
        """Note that these were encoded, but are not stored as that."""
        for key in exchange_ids:
            self._recent.pop(key, None)


def lack_a_base(connection: Connection, encoded: Sequence[Body]) -> bool:
    """Whether a base has been deleted since these were encoded."""
    rows = [body.row for body in encoded]
    bases = {row["base_id"] for row in rows} - {None, *(row["exchange_id"] for row in rows)}
    return len(_chain_costs(connection, bases)) < len(bases)


def detach_dependents(connection: Connection, doomed: sa.Select[Any]) -> None:
    """Store whole every exchange that is to survive the deletion of its base."""
    query = sa.select(bodies.c.exchange_id).where(
        bodies.c.base_id.in_(doomed), bodies.c.exchange_id.not_in(doomed)
    )
    for key in connection.execute(query).scalars().all():
        whole = _whole(sections := _resent(connection, key), {})
        connection.execute(bodies.update().where(bodies.c.exchange_id == key).values(whole))
        add_uses(connection, [Use(key, h, bytes) for h in _hashes_in(sections.get(_IMAGES, b""))])


def _resent(connection: Connection, exchange_id: str) -> Sections:
    return BodyReader(connection, [exchange_id], with_images=False).resent(exchange_id)


def _hashes_in(section: bytes) -> list[bytes]:
    return [section[at : at + _HASH_BYTES] for at in range(0, len(section), _HASH_BYTES)]


def _patched(
    new: Sections, base_id: str, base: Sections, cost: int, primers: Sections
) -> dict[str, Any] | None:
    patches = {
        name: make_patch(base.get(name, b""), data, primers[name]) for name, data in new.items()
    }
    # Copying from a dictionary is much faster than decoding new text.
    cost += _LINK_COST + sum(
        len(patch) + rewritten_bytes(patch, len(new[name])) // 16 for name, patch in patches.items()
    )
    if cost > max(_MAX_READ_FACTOR * size_of(new), _MIN_READ_BUDGET):
        return None
    return {"base_id": base_id, "chain_cost": cost, "patches": pack(patches)}


def _whole(sections: Sections, primers: Sections) -> dict[str, Any]:
    patches = pack(
        {name: make_patch(b"", data, primers.get(name, b"")) for name, data in sections.items()}
    )
    return {"base_id": None, "chain_cost": len(patches), "patches": patches}


def _chain_costs(connection: Connection, ids: Collection[str]) -> dict[str, int]:
    rows = connection.execute(_CHAIN_COSTS, {"keys": ids}).all() if ids else []
    return {row[0]: row[1] for row in rows}


def _owns(connection: Connection, ids: Collection[str]) -> dict[str, Sections]:
    rows = connection.execute(_OWNS, {"keys": list(ids)}).all() if ids else []
    return {row[0]: decode_own(row[1]) for row in rows}


def _with_bases(exchange_ids: Sequence[str]) -> sa.Select[Any]:
    link = sa.select(bodies.c.exchange_id, bodies.c.base_id)
    chain = link.where(bodies.c.exchange_id.in_(exchange_ids)).cte(recursive=True)
    chain = chain.union(link.join(chain, bodies.c.exchange_id == chain.c.base_id))
    return sa.select(chain.c.exchange_id)
