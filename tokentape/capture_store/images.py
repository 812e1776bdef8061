"""Stored images: each once, under its hash, for as long as some exchange uses it.

An exchange is noted as using only the images that its base lacks. When a base is deleted, the
exchanges that rest on it are stored whole, and take over its uses.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store import bulk
from tokentape.capture_store.database import batches
from tokentape.capture_store.schema import exchanges, image_uses, images


class Use(NamedTuple):
    exchange_id: str
    sha256: bytes
    data: Callable[[], bytes]
    """Asked for only if the image is not stored."""


def find_images(connection: Connection, hashes: Collection[bytes]) -> dict[bytes, bytes]:
    return {
        row.sha256: row.data
        for some in batches(list(hashes))
        for row in connection.execute(images.select().where(images.c.sha256.in_(some)))
    }


def used_by(connection: Connection, trajectory_ids: Collection[str]) -> set[bytes]:
    query = sa.select(image_uses.c.sha256).join(exchanges)
    return set(connection.scalars(query.where(exchanges.c.trajectory_id.in_(trajectory_ids))))


def add_uses(connection: Connection, uses: Iterable[Use]) -> None:
    """Call it under the write lock, or an image that is found stored might go meanwhile."""
    for some in batches(list(uses)):
        wanted = {use.sha256: use.data for use in some}
        stored = sa.select(images.c.sha256).where(images.c.sha256.in_(wanted))
        for key in wanted.keys() - set(connection.scalars(stored)):
            connection.execute(images.insert(), {"sha256": key, "data": wanted[key]()})
        pairs = {(use.exchange_id, use.sha256) for use in some}
        noted = image_uses.select().where(image_uses.c.exchange_id.in_({key for key, _ in pairs}))
        pairs -= {(row.exchange_id, row.sha256) for row in connection.execute(noted)}
        rows: list[dict[str, Any]] = [{"exchange_id": key, "sha256": h} for key, h in pairs]
        bulk.apply(connection, bulk.Insert(image_uses, rows))


def forget_unused(connection: Connection, hashes: Collection[bytes]) -> None:
    is_used = sa.exists().where(image_uses.c.sha256 == images.c.sha256)
    for some in batches(list(hashes)):
        connection.execute(images.delete().where(images.c.sha256.in_(some), ~is_used))
