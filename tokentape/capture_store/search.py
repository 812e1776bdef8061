"""The search index: a trajectory's terms in overlapping passages, in FTS5 or as tsvectors.

It is apart from the records, since it needs no tokenizer and no trainer should wait for it.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from tokentape.capture_store import bulk
from tokentape.capture_store.bulk import Insert, Update, among
from tokentape.capture_store.database import Database, Write
from tokentape.capture_store.encoding.sections import compress
from tokentape.capture_store.schema import exchanges, generations, passages, trajectories
from tokentape.capture_store.trajectories import tag_of
from tokentape.model.terms import MAX_PHRASE_TERMS, Phrase, phrase_of, tag_term
from tokentape.model.trajectory import Filters

IS_UNINDEXED = trajectories.c.indexed_revision < trajectories.c.exchanges_revision

# A tsvector silently loses positions beyond 16,383, and beyond 256 for one term. It is refused
# beyond 1 MB, which this many of the longest terms do not reach.
_PASSAGE_TERMS, _MOST_REPEATS = 16_000, 255
_PAGES_MERGED_AT_ONCE = 500

_STATES = sa.select(trajectories.c.id, trajectories.c.indexed_revision).where(
    among(trajectories.c.id)
)
_CALLS = (
    sa.select(exchanges.c.id, exchanges.c.trajectory_id, generations.c.ordinal)
    .outerjoin_from(exchanges, generations)
    .where(among(exchanges.c.trajectory_id))
)
_STORED = sa.select(passages.c.trajectory_id, passages.c.digest, passages.c.id).where(
    among(passages.c.trajectory_id)
)
_DELETE = passages.delete().where(among(passages.c.id))


class Passage(NamedTuple):
    digest: int
    terms: str | bytes
    """The value of that column."""
    text: str | None = None
    """On SQLite, what its index is given."""


class Entry(NamedTuple):
    """What is to be stored of one trajectory."""

    trajectory_id: str
    revision: int
    """The store's, when its exchanges were read."""
    passages: list[Passage]
    generations: dict[str, list[dict[str, Any]]]
    """The rows of each of its exchanges."""


def tool_term(name: str) -> str:
    return tag_term("t", tag_of(name, ""))


def user_term(user: Any) -> str:
    return tag_term("u", tag_of("", user))


def metadata_term(key: str, value: Any) -> str:
    return tag_term("m", tag_of(key, value))


def search_conditions(filters: Filters) -> list[sa.ColumnElement[bool]]:
    terms = [metadata_term(*pair) for pair in filters.request_metadata]
    terms += [] if filters.tool is None else [tool_term(filters.tool)]
    terms += [] if filters.user is None else [user_term(filters.user)]
    phrases = [Phrase((term,)) for term in terms]
    phrases += [] if filters.q is None else [phrase_of(filters.q)]
    is_its = sa.exists().where(passages.c.trajectory_id == trajectories.c.id)
    return [
        is_its.where(_Holds(sa.literal(phrase, _Query))).correlate_except(passages)
        for phrase in phrases
    ]


class _Query(sa.TypeDecorator[Phrase]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        terms, is_open = Phrase(*value)
        if dialect.name == "sqlite":
            return f'"{" ".join(terms)}"' + " *" * is_open
        phrase = " <-> ".join(f"'{term}'" for term in terms) + ":*" * is_open
        return " & ".join([*_pairs(terms[:-1] if is_open else terms), phrase])


class _Holds(FunctionElement[bool]):
    inherit_cache = True


@compiles(_Holds, "sqlite")
def _holds_on_sqlite(element: _Holds, compiler: Any, **options: Any) -> str:
    query = compiler.process(element.clauses, **options)
    # Without the plus, it would go through all matches for each trajectory.
    return f"+passages.id IN (SELECT rowid FROM passage_index WHERE passage_index MATCH {query})"


@compiles(_Holds, "postgresql")
def _holds_on_postgres(element: _Holds, compiler: Any, **options: Any) -> str:
    return f"passages.terms @@ CAST({compiler.process(element.clauses, **options)} AS tsquery)"


def to_passages(terms: Sequence[str], *, is_sqlite: bool) -> list[Passage]:
    """When terms are added at the end, all but the last passage stay as they were."""
    found = {}
    for part in _cut(terms, _PASSAGE_TERMS if is_sqlite else _MOST_REPEATS):
        text = " ".join(part)
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
        if is_sqlite:
            # FTS5 deletes by term and row, so the trigger needs neither order nor repeats.
            found[digest] = Passage(digest, compress(" ".join(sorted(set(part))).encode()), text)
        else:
            found[digest] = Passage(digest, _tsvector(part))
    return list(found.values())


def _cut(terms: Sequence[str], most_repeats: int) -> Iterator[Sequence[str]]:
    """Passages overlap, so that each phrase is whole in one of them."""
    start = end = 0
    while end < len(terms):
        part = terms[start : start + _PASSAGE_TERMS]
        counts: dict[str, int] = defaultdict(int)
        for position, term in enumerate(part if len(part) > most_repeats else ()):
            counts[term] += 1
            if counts[term] > most_repeats:
                part = part[:position]
                break
        yield part
        end = start + len(part)
        start = end - MAX_PHRASE_TERMS + 1


def _tsvector(terms: Sequence[str]) -> str:
    places = defaultdict(list)
    for position, term in enumerate(terms, 1):
        places[term].append(str(position))
    placed = [f"'{term}':{','.join(where)}" for term, where in places.items()]
    return " ".join([*placed, *_pairs(terms)])


def _pairs(terms: Sequence[str]) -> set[str]:
    """Return a short digest of each two neighbours, as lexemes.

    GIN has no positions. Without these, a phrase of common words is checked against every row.
    """
    digests = map(zlib.crc32, map(b" ".join, pairwise(map(str.encode, terms))))
    return {f"'#{digest & 0xFFFF:x}'" for digest in digests}


def save_entries(write: Write, entries: Sequence[Entry]) -> None:
    """Skip one that someone has overtaken, or whose calls are no longer all its own."""
    connection, keys = write.connection, {"keys": [entry.trajectory_id for entry in entries]}
    indexed_at = {row.id: row.indexed_revision for row in connection.execute(_STATES, keys)}
    calls = connection.execute(_CALLS, keys).all()
    owners = {call.id: call.trajectory_id for call in calls}
    counted = {call.id for call in calls if call.ordinal is not None}
    entries = [
        entry
        for entry in entries
        if indexed_at.get(entry.trajectory_id, entry.revision) < entry.revision
        and all(owners.get(key) == entry.trajectory_id for key in entry.generations)
    ]
    rows = [
        {"exchange_id": key, **row}
        for entry in entries
        for key in entry.generations.keys() - counted
        for row in entry.generations[key]
    ]
    marks = [{"old_id": e.trajectory_id, "indexed_revision": e.revision} for e in entries]
    _replace_passages(connection, entries)
    bulk.apply(connection, Insert(generations, rows), Update(trajectories, ["id"], marks))


def _replace_passages(connection: Connection, entries: Sequence[Entry]) -> None:
    wanted = {(e.trajectory_id, passage.digest): passage for e in entries for passage in e.passages}
    found = connection.execute(_STORED, {"keys": [entry.trajectory_id for entry in entries]})
    stored = {(owner, digest): key for owner, digest, key in found}
    # Writers take turns, so nobody else can take these ids.
    last = connection.scalar(sa.select(sa.func.max(passages.c.id))) or 0
    if outdated := [stored[key] for key in stored.keys() - wanted]:
        connection.execute(_DELETE, {"keys": outdated})
    new = dict(enumerate((key for key in wanted if key not in stored), last + 1))
    rows = [
        {"id": number, "trajectory_id": key[0], "digest": key[1], "terms": wanted[key].terms}
        for number, key in new.items()
    ]
    if rows:
        connection.execute(passages.insert(), rows)
    if texts := [(number, wanted[key].text) for number, key in new.items() if wanted[key].text]:
        connection.exec_driver_sql("INSERT INTO passage_index (rowid, terms) VALUES (?, ?)", texts)


def drop_deleted_terms(database: Database) -> Iterator[None]:
    """FTS5 only notes a deletion until it merges. Do that in steps, and yield after each."""
    merge = "INSERT INTO passage_index (passage_index, rank) VALUES ('merge', ?)"
    changes = "SELECT total_changes()"
    # A negative number begins to merge all segments into one, and a positive one goes on.
    pages = -_PAGES_MERGED_AT_ONCE
    while database.is_sqlite:
        with database.writing_unordered() as connection:
            before = connection.exec_driver_sql(changes).scalar_one()
            connection.exec_driver_sql(merge, (pages,))
            if connection.exec_driver_sql(changes).scalar_one() - before < 2:
                return
        pages = _PAGES_MERGED_AT_ONCE
        yield
