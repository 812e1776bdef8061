"""Finding stored exchanges by the keys that their replies offer."""

from collections.abc import Container, Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import batches
from tokentape.capture_store.queries import get_exchange
from tokentape.capture_store.schema import exchanges, offered_keys
from tokentape.capture_store.trajectories import resolve_aliases
from tokentape.model.exchange import Exchange

_MAX_RIVALS = 8


def find_offering(
    connection: Connection,
    keys: Sequence[int],
    caller: str,
    trajectory: str | None,
    known: Container[str],
) -> dict[int, list[Exchange]]:
    """Return the first key that is on offer with its newest exchanges, oldest first, or nothing.

    Those whose ids are `known` are left out.
    """
    allowed = [exchanges.c.caller == caller]
    if trajectory is not None:
        allowed.append(
            exchanges.c.trajectory_id == resolve_aliases(connection, [trajectory])[trajectory]
        )
    offers = sa.select(offered_keys.c.key).join(exchanges).where(*allowed)
    for batch in batches(keys):
        offered = set(connection.scalars(offers.where(offered_keys.c.key.in_(batch)).distinct()))
        for key in filter(offered.__contains__, batch):
            query = offers.with_only_columns(exchanges.c.id).where(offered_keys.c.key == key)
            query = query.order_by(exchanges.c.ended_at.desc())
            newest = connection.scalars(query.limit(1 if trajectory else _MAX_RIVALS)).all()
            wanted = [name for name in newest[::-1] if name not in known]
            return {key: [e for name in wanted if (e := get_exchange(connection, name))]}
    return {}
