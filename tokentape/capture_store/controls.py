"""The rows of the controls, which deleting and pruning change too. `cluster/` acts on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write
from tokentape.capture_store.schema import controls, replicas
from tokentape.capture_store.weight_versions import note_version
from tokentape.model import jsonio
from tokentape.model.names import id_in_run

SYNC = "sync"
WEIGHT_VERSION = "weight_version"
EVERYONE = "tokentape"
"""The channel on which all replicas listen."""
CONTROLS_CHANGED = "controls"

_UNSET = jsonio.dumps(None)
_NOTIFY = "SELECT pg_notify(channel, %s) FROM unnest(%s::text[]) AS channel"
_CHANGED = controls.select().where(controls.c.revision > sa.bindparam("after"))


def notify(connection: Connection, channels: Sequence[str], message: str) -> None:
    """Tell those who listen, once this transaction commits. SQLite has nobody who could."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_NOTIFY, (message, list(channels)))


def pins_of(trajectory_id: str) -> str:
    return f"pins/{trajectory_id}"


def pins_in_run(name: str, run: str | None) -> str:
    """For the calls that name this run. They outrank the pins of the name."""
    return pins_of(id_in_run(name, run))


def pins_of_calls(name: str, run: str | None) -> list[str]:
    """Return every key that a call of this trajectory reads, whether it names its run or not."""
    return [pins_of(name), pins_in_run(name, None), pins_in_run(name, run)]


def set_controls(write: Write, values: Mapping[str, Any]) -> int:
    """Store controls, None for one that is unset, and return the revision to wait for."""
    for name, value in values.items():
        row = {"value": jsonio.dumps(value), "revision": write.revision}
        change = controls.update().where(controls.c.name == name).values(row)
        if not write.connection.execute(change).rowcount:
            write.connection.execute(controls.insert(), row | {"name": name})
    if version := values.get(WEIGHT_VERSION):
        note_version(write, version)
    if write.revision:  # Tallies have none, and concern no replica.
        notify(write.connection, [EVERYONE], CONTROLS_CHANGED)
    return write.revision


def unset_controls(write: Write, names: Sequence[str]) -> None:
    """Unset those that exist. Their rows stay, since that is how replicas learn of it."""
    change = controls.update().where(controls.c.name.in_(names))
    if write.connection.execute(change.values(value=_UNSET, revision=write.revision)).rowcount:
        notify(write.connection, [EVERYONE], CONTROLS_CHANGED)


def forget_unset_controls(write: Write) -> None:
    """Delete the rows of unset controls that every replica has seen."""
    is_awaited = sa.exists().where(replicas.c.acknowledged < controls.c.revision)
    unset = controls.delete().where(controls.c.value == _UNSET, controls.c.name != SYNC)
    write.connection.execute(unset.where(~is_awaited))


def get_control(connection: Connection, name: str) -> Any:
    value = connection.scalar(sa.select(controls.c.value).where(controls.c.name == name))
    return value and jsonio.loads(value)


def changed_controls(connection: Connection, after: int) -> tuple[dict[str, Any], int]:
    """Return the controls set after a revision, and the revision that they reach."""
    rows = connection.execute(_CHANGED, {"after": after}).all()
    values = {row.name: jsonio.loads(row.value) for row in rows}
    return values, max((row.revision for row in rows), default=after)
