"""Creating, labelling, restarting and deleting trajectories."""

import hashlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.controls import pins_of_calls, unset_controls
from tokentape.capture_store.database import Write, batches
from tokentape.capture_store.encoding.bodies import detach_dependents
from tokentape.capture_store.images import forget_unused, used_by
from tokentape.capture_store.naming import NO_RUN, Row, for_call, for_labels, namesakes, of_run
from tokentape.capture_store.readiness import is_ready
from tokentape.capture_store.schema import (
    batch_members,
    exchanges,
    sought_keys,
    tombstones,
    trajectories,
    trajectory_aliases,
    trajectory_metrics,
    trajectory_tags,
)
from tokentape.capture_store.tallies import note_departures, replace_records
from tokentape.model import clock, jsonio
from tokentape.model.jsonio import JsonObject, without_nulls
from tokentape.model.names import BEFORE, column_text, id_in_run, name_in

RESTARTED = "restarted"
"""Why calls are set aside, where the user gives no reason."""

MAX_LABEL_BYTES = 1 << 20
_MAX_LABEL_KEYS = 1000
_MAX_LABEL_DEPTH = 32
_ID_KEPT = 200
_MERGED_FLAGS = ("finished", "has_gap")
_MERGED_BY_KEY = ("metrics", "metadata")

_NAME = sa.bindparam("name", type_=sa.Text)
_ALIASED = sa.select(trajectory_aliases.c.trajectory_id).where(trajectory_aliases.c.alias == _NAME)
_BY_NAME = trajectories.select().where(
    trajectories.c.id == sa.func.coalesce(_ALIASED.scalar_subquery(), _NAME)
)


class LabelError(ValueError):
    """Labels that cannot be stored. The message says why."""


def find_row(connection: Connection, name: str) -> sa.Row[Any] | None:
    """Return the trajectory with this id or alias."""
    if column_text(name) != name:
        return None
    return connection.execute(_BY_NAME, {"name": name}).first()


def touched(write: Write, *, exchanges_changed: bool = False) -> dict[str, Any]:
    """Return the column values that mark a trajectory as changed in this transaction."""
    values: dict[str, Any] = {"revision": write.revision, "updated_at": clock.now()}
    if exchanges_changed:
        values |= {"exchanges_revision": write.revision, "stale": True}
    return values


def ensure_trajectory(write: Write, name: str) -> str:
    """Return the id for an id or alias, creating the trajectory if there is none."""
    if row := find_row(write.connection, name):
        return str(row.id)
    values = {"id": name, "name": name_in(name), "created_at": clock.now()} | touched(write)
    write.connection.execute(trajectories.insert(), values)
    return name


def claim(
    write: Write, name: str, run: str | None, *, keeps_id: bool = False, is_asked: bool = False
) -> str:
    """Return the id of the trajectory for calls of this name and run, creating it if need be.

    With `keeps_id`, a new one has the name as its id wherever that is free. With `is_asked`, a user
    has picked the run, so one that is labelled with another will not do.
    """
    connection = write.connection
    rows = namesakes(connection, name)
    if row := (for_labels if is_asked else for_call)(rows, run):
        if run and row.named_run is None:
            note_departures(write, [] if row.run else [row.id])
            _change(write, row.id, named_run=run, run=row.run or run)
        return str(row.id)
    if run and (relabelled := of_run(rows, run)):
        # It was labelled with a run that turns out to have a rollout of its own.
        note_departures(write, [relabelled.id])
        _change(write, relabelled.id, run=relabelled.named_run)
    # An id that another run had stays spent, or its exported rows would seem to be replaced.
    spent_by = connection.scalar(sa.select(tombstones.c.run).filter_by(trajectory_id=name))
    is_taken = find_row(connection, name) if keeps_id else rows
    key = id_in_run(name, run) if is_taken or (run and spent_by not in (None, run)) else name
    ensure_trajectory(write, key)
    values = {"named_run": run, "run": run} if run else {}
    _change(write, key, **values | ({} if key == name else {"name": name}))
    return key


def _change(write: Write, key: str, **values: Any) -> None:
    change = trajectories.update().where(trajectories.c.id == key)
    write.connection.execute(change.values(touched(write) | values))


def restart(write: Write, key: str, reason: str) -> str:
    """Empty a trajectory of its calls and results. Return the id of the one that now has them."""
    connection, is_it = write.connection, trajectories.c.id == key
    changed = touched(write, exchanges_changed=True)
    _change(write, key, restarted_at=clock.now())
    row = connection.execute(trajectories.select().where(is_it)).one()
    aside = set_aside_of(write, row, reason)
    # Not its group, in which it would count as a member.
    kept = {name: getattr(row, name) for name in ("reward", "metrics", "has_gap", "created_at")}
    _change(write, aside, **kept | changed)
    # Or a parent that turns up late would take them back into a trajectory that is trained.
    earlier = sa.select(exchanges.c.id).where(exchanges.c.trajectory_id == key)
    connection.execute(sought_keys.delete().where(sought_keys.c.exchange_id.in_(earlier)))
    moved = exchanges.update().where(exchanges.c.trajectory_id == key)
    connection.execute(moved.values(trajectory_id=aside))
    replace_records(write, [key])
    _change(write, key, reward=None, metrics=None, finished=False, has_gap=False, **changed)
    _index_metrics(write, aside, row.metrics)
    _index_metrics(write, key, None)
    return aside


def set_aside_of(write: Write, row: Row, reason: str = RESTARTED) -> str:
    """Return the id of the trajectory for the calls that began before this one's last restart."""
    key = f"{row.id[:_ID_KEPT]}{BEFORE}{row.restarted_at}"
    if find_row(write.connection, key) is None:
        labels = {"run": row.run, "metadata": load_labels(row.metadata), "finished": True}
        _set_labels(write, key, labels | {"set_aside": column_text(reason)}, _unchecked)
    return key


def restarted_from(connection: Connection, aside: Row) -> Row | None:
    """Return the trajectory whose restart set this one aside."""
    start, _, moment = aside.id.rpartition(BEFORE)
    if len(start) < _ID_KEPT or not moment.isdecimal():
        return find_row(connection, start)
    column = trajectories.c
    is_it = (sa.func.substr(column.id, 1, _ID_KEPT) == start) & (column.restarted_at >= int(moment))
    query = trajectories.select().where(is_it).order_by(column.restarted_at).limit(1)
    return connection.execute(query).first()


def set_labels(write: Write, name: str, labels: Mapping[str, Any]) -> str:
    """Set `reward`, `run`, `group` or `finished`, and merge `metrics` or `metadata` by key.

    None removes a value. Setting what is there already is no change, and keeps the revision.
    """
    if "run" in labels and (row := find_row(write.connection, name)):
        others = [r for r in namesakes(write.connection, row.name or row.id) if r.id != row.id]
        if labels["run"] != row.run and of_run(others, run := labels["run"] or NO_RUN):
            raise LabelError(f"The run {run!r} has a trajectory {row.name or row.id!r} already")
    return _set_labels(write, name, labels, checked_json)


def _set_labels(
    write: Write, name: str, labels: Mapping[str, Any], encode: Callable[[str, JsonObject], bytes]
) -> str:
    connection = write.connection
    key = ensure_trajectory(write, name)
    is_it = trajectories.c.id == key
    stored = connection.execute(trajectories.select().where(is_it)).one()._asdict()
    values = {"group_name" if label == "group" else label: v for label, v in labels.items()}
    for column in values.keys() & _MERGED_BY_KEY:
        values[column] = _merged(column, stored[column], values[column], encode)
    changed = {column: value for column, value in values.items() if value != stored[column]}
    if is_ready(stored | changed) and not is_ready(stored):
        changed["ready_at"] = clock.now()
    if changed.keys() & {"run", "group_name"}:
        note_departures(write, [key])
    if changed:
        connection.execute(trajectories.update().where(is_it).values(changed | touched(write)))
    if "metadata" in changed:
        connection.execute(trajectory_tags.delete().where(trajectory_tags.c.trajectory_id == key))
        if tags := {tag_of(*item) for item in load_labels(changed["metadata"]).items()}:
            rows = [{"tag": tag, "trajectory_id": key} for tag in tags]
            connection.execute(trajectory_tags.insert(), rows)
    if "metrics" in changed:
        _index_metrics(write, key, changed["metrics"])
    return key


def _index_metrics(write: Write, key: str, stored: bytes | None) -> None:
    most = sys.float_info.max  # An integer can be larger.
    rows = [
        {"trajectory_id": key, "tag": metric_tag(name), "value": float(max(-most, min(n, most)))}
        for name, n in load_labels(stored).items()
        if isinstance(n, int | float)
    ]
    write.connection.execute(trajectory_metrics.delete().filter_by(trajectory_id=key))
    if rows:
        write.connection.execute(trajectory_metrics.insert(), rows)


def _merged(
    name: str,
    stored: bytes | None,
    given: JsonObject | None,
    encode: Callable[[str, JsonObject], bytes],
) -> bytes | None:
    kept = without_nulls({} if given is None else load_labels(stored) | given)
    return encode(name, kept) if kept else None


def set_turn_labels(write: Write, exchange_id: str, labels: Mapping[str, Any]) -> JsonObject | None:
    """Set an exchange's `reward` or merge its `metadata`. Return them, or None if it is gone."""
    own = exchanges.c
    query = sa.select(own.id, own.trajectory_id, own.reward, own.metadata).filter_by(id=exchange_id)
    if (stored := write.connection.execute(query).first()) is None:
        return None
    values = dict(labels)
    if "metadata" in values:
        values["metadata"] = _merged("metadata", stored.metadata, values["metadata"], checked_json)
    if (now := stored._asdict() | values) != stored._asdict():
        write.connection.execute(exchanges.update().filter_by(id=exchange_id).values(values))
        _change(write, stored.trajectory_id)
    return now | {"metadata": load_labels(now["metadata"])}


def exchanges_named(connection: Connection, name: str) -> Sequence[sa.Row[Any, Any]]:
    """Return the exchange with this id, or else those with this response id."""
    query = sa.select(exchanges.c.id, exchanges.c.trajectory_id)
    own = connection.execute(query.filter_by(id=column_text(name))).all()
    return own or connection.execute(query.filter_by(response_id=column_text(name))).all()


def merge_labels(write: Write, source: Row, target: str) -> None:
    """Give `target` what was set on `source`, where it has no value of its own.

    What calls bring with them, such as the run, is merged where they are stored.
    """
    others = (getattr(source, name) for name in (*_MERGED_FLAGS, *_MERGED_BY_KEY))
    if source.reward is None and not any(others):
        return
    query = trajectories.select().where(trajectories.c.id.in_([source.id, target]))
    rows = {row.id: row._asdict() for row in write.connection.execute(query)}
    old, new = rows[source.id], rows[target]
    labels = {"reward": old["reward"]} if new["reward"] is None else {}
    labels |= {name: old[name] or new[name] for name in _MERGED_FLAGS}
    labels |= {name: load_labels(old[name]) | load_labels(new[name]) for name in _MERGED_BY_KEY}
    # Both halves were accepted, so their sum is not held to the limits.
    _set_labels(write, target, labels, _unchecked)


def _unchecked(_: str, labels: JsonObject) -> bytes:
    return jsonio.dumps_strict(labels)


def delete_trajectories(write: Write, ids: Sequence[str]) -> None:
    connection, aliases = write.connection, trajectory_aliases.c
    rows = connection.execute(trajectories.select().where(trajectories.c.id.in_(ids)))
    runs = dict.fromkeys(ids) | {row.id: row.named_run or row.run for row in rows}
    query = sa.select(aliases.alias, aliases.trajectory_id).where(aliases.trajectory_id.in_(ids))
    runs |= {alias: runs[key] for alias, key in connection.execute(query)}
    names = list(runs)
    doomed = sa.select(exchanges.c.id).where(exchanges.c.trajectory_id.in_(ids))
    detach_dependents(connection, doomed)
    note_departures(write, ids)
    replace_records(write, ids)
    connection.execute(batch_members.delete().where(batch_members.c.trajectory_id.in_(ids)))
    images = used_by(connection, ids)
    connection.execute(trajectories.delete().where(trajectories.c.id.in_(ids)))
    forget_unused(connection, images)
    for keys in batches(names):
        connection.execute(tombstones.delete().where(tombstones.c.trajectory_id.in_(keys)))
        for pins in batches([one for key in keys for one in pins_of_calls(key, runs[key])]):
            unset_controls(write, pins)
    graves = [{"trajectory_id": key, "deleted_at": clock.now(), "run": runs[key]} for key in names]
    connection.execute(tombstones.insert(), graves)


def load_labels(stored: bytes | None) -> JsonObject:
    return jsonio.loads_exact(stored) if stored else {}


def tag_of(key: str, value: Any) -> int:
    """Digest one metadata entry. A value that is not a string counts as its JSON."""
    text = jsonio.as_text(value)
    digest = hashlib.blake2b(jsonio.text_bytes(f"{len(key)}:{key}{text}"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def metric_tag(name: str) -> int:
    return tag_of(name, "")


def checked_json(name: str, labels: JsonObject) -> bytes:
    if len(labels) > _MAX_LABEL_KEYS:
        raise LabelError(f"{name} would have more than {_MAX_LABEL_KEYS:,} keys")
    _check_value(name, labels, 1)
    data = jsonio.dumps_strict(labels)
    if len(data) > MAX_LABEL_BYTES:
        raise LabelError(f"{name} would be larger than {MAX_LABEL_BYTES >> 20} MiB")
    return data


def _check_value(name: str, value: Any, depth: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise LabelError(f"{name} holds {value}, which is not a finite number")
    if isinstance(value, dict | list):
        if depth > _MAX_LABEL_DEPTH:
            raise LabelError(f"{name} is nested more than {_MAX_LABEL_DEPTH} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_value(name, item, depth + 1)
