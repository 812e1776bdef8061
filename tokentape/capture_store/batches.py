"""Stored batches.

A batch keeps a snapshot of each member: its labels, its calls' ids and labels, and its records'
layouts. So its rows stay the same after a late call, a new reward, a restart or a rebuild.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.bulk import among
from tokentape.capture_store.database import Write
from tokentape.capture_store.encoding.bodies import BodyReader
from tokentape.capture_store.encoding.sections import compress, decompress, pack, unpack
from tokentape.capture_store.naming import NO_RUN
from tokentape.capture_store.queries import StoredExchanges, get_trajectories
from tokentape.capture_store.records import Built, built_of, stored_rows
from tokentape.capture_store.schema import batch_members, batches, exchanges, group_settings
from tokentape.capture_store.trajectories import load_labels
from tokentape.model import jsonio
from tokentape.model.fields import Fields
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text, id_in_run
from tokentape.model.trajectory import TrajectoryInfo

_INFO = Fields(
    "id run group reward metrics metadata finished has_gap revision created_at updated_at "
    "build_error name truncated"
)
_SNAPSHOTS = sa.select(batch_members.c.trajectory_id, batch_members.c.snapshot).where(
    batch_members.c.batch == sa.bindparam("batch"), among(batch_members.c.trajectory_id)
)
_CALLS = exchanges.select().where(among(exchanges.c.id))


class Member(NamedTuple):
    id: str
    snapshot: bytes


def snapshots(connection: Connection, ids: Sequence[str]) -> Iterator[Member]:
    infos = {info.id: info for info in get_trajectories(connection, ids)}
    calls: dict[str, list[object]] = {key: [] for key in ids}
    call = exchanges.c
    query = sa.select(call.trajectory_id, call.id, call.reward, call.metadata)
    query = query.where(call.trajectory_id.in_(ids)).order_by(call.started_at, call.id)
    for owner, key, reward, metadata in connection.execute(query):
        calls[owner].append([key, reward, load_labels(metadata)])
    for key, rows in stored_rows(connection, ids).items():
        counts = [[row["token_count"], row["loss_token_count"]] for row in rows]
        head = {"trajectory": _INFO.dump(infos[key]), "calls": calls[key], "records": counts}
        layouts = {str(ordinal): row["layout"] for ordinal, row in enumerate(rows)}
        yield Member(key, compress(pack({"head": jsonio.dumps(head)} | layouts)))


def save_batch(write: Write, description: JsonObject, members: Sequence[Member]) -> bool:
    """Store a batch, unless another has taken its name, a group or a member."""
    execute, name, run = write.connection.execute, description["name"], description["run"]
    keys = {"keys": [id_in_run(group["id"], run) for group in description["groups"]]}
    is_free = among(group_settings.c.id) & group_settings.c.batch.is_(None)
    free = execute(sa.select(sa.func.count()).where(is_free), keys).scalar()
    is_taken = sa.exists().where(among(batch_members.c.trajectory_id))
    if execute(sa.select(is_taken), {"keys": [member.id for member in members]}).scalar():
        return False
    if free != len(keys["keys"]) or find_batch(write.connection, name):
        return False
    execute(group_settings.update().where(is_free).values(batch=name), keys)
    row = {"name": name, "run": run or NO_RUN, "revision": write.revision}
    execute(batches.insert(), row | {"description": jsonio.dumps(description)})
    rows = [
        {"batch": name, "position": position, "trajectory_id": key, "snapshot": snapshot}
        for position, (key, snapshot) in enumerate(members)
    ]
    execute(batch_members.insert(), rows)
    return True


def find_batch(connection: Connection, name: str) -> JsonObject | None:
    stored = connection.scalar(sa.select(batches.c.description).filter_by(name=column_text(name)))
    return jsonio.loads(stored) if stored else None


def list_batches(
    connection: Connection, run: str | None, after: int, limit: int
) -> list[tuple[int, JsonObject]]:
    """Return batches with their revisions, oldest first."""
    query = sa.select(batches.c.revision, batches.c.description).where(batches.c.revision > after)
    query = query if run is None else query.filter_by(run=run)
    rows = connection.execute(query.order_by(batches.c.revision).limit(limit))
    return [(revision, jsonio.loads(description)) for revision, description in rows]


def newest_batches(
    connection: Connection, run: str | None, part: slice
) -> tuple[list[JsonObject], int]:
    """Return a part of one run's batches, newest first, and how many it has."""
    is_its = batches.c.run == (column_text(run) or NO_RUN)
    query = sa.select(batches.c.description).where(is_its).order_by(batches.c.revision.desc())
    found = [jsonio.loads(one) for one in connection.scalars(query.slice(part.start, part.stop))]
    return found, connection.scalar(sa.select(sa.func.count()).where(is_its)) or 0


def delete_batch(write: Write, name: str) -> bool:
    """Free a batch's groups. Return whether there was one."""
    execute, key = write.connection.execute, column_text(name)
    execute(group_settings.update().filter_by(batch=key).values(batch=None))
    return bool(execute(batches.delete().filter_by(name=key)).rowcount)


def batches_of(connection: Connection, trajectory_ids: Sequence[str]) -> list[str]:
    query = sa.select(batch_members.c.batch).where(
        batch_members.c.trajectory_id.in_(trajectory_ids)
    )
    return list(connection.scalars(query.distinct()))


def forget_empty_batches(write: Write, names: Sequence[str]) -> None:
    """Their groups stay taken, in case a member that did not count is left."""
    has_members = sa.exists().where(batch_members.c.batch == batches.c.name)
    write.connection.execute(batches.delete().where(batches.c.name.in_(names), ~has_members))


def read_members(connection: Connection, name: str, ids: Sequence[str]) -> list[Built | None]:
    """Return members as they were when the batch was taken, and None for each that is deleted."""
    found = connection.execute(_SNAPSHOTS, {"batch": name, "keys": ids})
    parts = {key: unpack(decompress(snapshot)) for key, snapshot in found}
    heads = {key: jsonio.loads_exact(sections["head"]) for key, sections in parts.items()}
    wanted = [call[0] for head in heads.values() for call in head["calls"]]
    calls = {row.id: row for row in connection.execute(_CALLS, {"keys": wanted}).all()}
    bodies = BodyReader(connection, list(calls))

    def as_it_was(key: str) -> Built | None:
        then = {
            call: {"trajectory_id": key, "reward": reward, "metadata": metadata}
            for call, reward, metadata, *_ in heads[key]["calls"]
        }
        if not then.keys() <= calls.keys():
            return None
        rows = [
            {"layout": parts[key][str(ordinal)], "token_count": tokens, "loss_token_count": losses}
            for ordinal, (tokens, losses, *_) in enumerate(heads[key]["records"])
        ]
        stored = StoredExchanges(map(calls.__getitem__, then), bodies, then)
        return built_of(TrajectoryInfo(**_INFO.load(heads[key]["trajectory"])), rows, stored)

    return [as_it_was(key) if key in heads else None for key in ids]
