"""Finding a stored response for the agent that was given it."""

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.queries import get_exchange
from tokentape.capture_store.schema import exchanges
from tokentape.model.exchange import Exchange, Protocol, Status
from tokentape.model.names import column_text


def find_response(connection: Connection, response_id: str, caller: str) -> Exchange | None:
    query = sa.select(exchanges.c.id).filter_by(
        response_id=column_text(response_id),
        caller=caller,
        protocol=Protocol.RESPONSES.value,
        status=Status.COMPLETE.value,
    )
    found = connection.scalar(query.order_by(exchanges.c.started_at.desc()))
    return get_exchange(connection, found) if found else None
