"""Which trajectory a name stands for.

Each run has its own trajectory of a name. The first has the name as its id, and later ones have an
`id_in_run`. Only the store decides that, since only there do all replicas' calls meet.
"""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.bulk import among
from tokentape.capture_store.schema import trajectories, trajectory_aliases
from tokentape.model.names import column_text

Row = sa.Row[*tuple[Any, ...]]

NO_RUN = ""
"""Picks the trajectory that has no run, where None leaves the run open."""

_RUNS_TOLD = 5
_ALIASES = trajectory_aliases.select().where(among(trajectory_aliases.c.alias))
_NAMED = trajectories.select().where(among(trajectories.c.id) | among(trajectories.c.name, "names"))


class AmbiguousNameError(ValueError):
    """Several runs use a name, and none was given."""

    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        runs = sorted(row.run or NO_RUN for row in rows)
        told = ", ".join([*map(repr, runs[:_RUNS_TOLD]), *["…"][: len(runs) > _RUNS_TOLD]])
        super().__init__(f"{len(runs)} runs have a trajectory {name!r} ({told})")


def resolve_aliases(connection: Connection, names: Collection[str]) -> dict[str, str]:
    """Map each name to the id of its trajectory. A name that is no alias stands for itself."""
    rows = connection.execute(_ALIASES, {"keys": names}).all()
    found = {row.alias: row.trajectory_id for row in rows}
    return {name: found.get(name, name) for name in names}


def namesakes_of(connection: Connection, names: Collection[str]) -> dict[str, list[Row]]:
    """Return, for each name, the trajectories that have it as their name, id or alias."""
    ids = resolve_aliases(connection, names)
    found: dict[str, list[Row]] = {key: [] for key in (*ids, *ids.values())}
    for row in connection.execute(_NAMED, {"keys": found, "names": found}).all():
        for key in {row.id, row.name} & found.keys():
            found[key].append(row)
    return {name: found[name] + (found[key] if key != name else []) for name, key in ids.items()}


def namesakes(connection: Connection, name: str) -> list[Row]:
    return namesakes_of(connection, [name])[name] if column_text(name) == name else []


def find_named(connection: Connection, name: str, run: str | None) -> Row | None:
    """Return the trajectory that a user means, or raise AmbiguousNameError."""
    rows = namesakes(connection, name)
    if run is None and len(rows) > 1:
        raise AmbiguousNameError(name, rows)
    return next(iter(rows), None) if run is None else of_run(rows, run)


def of_run(rows: Sequence[Row], run: str) -> Row | None:
    """A trajectory that was given another run as a label is found by both."""
    return next((row for row in rows if run in (row.named_run, row.run or NO_RUN)), None)


def for_call(rows: Sequence[Row], run: str | None) -> Row | None:
    """Return the one of these namesakes that takes a call of this run, if any does."""
    only = rows[0] if len(rows) == 1 else None
    if not run:
        return only if only and run is None else of_run(rows, NO_RUN)
    for row in rows:
        if (row.named_run or row.run) == run:
            return row
    if only is None or only.named_run:
        return None
    # Labels often come before the first call, and calls need name no run. So it takes two signs.
    signs_of_another_rollout = (only.run, only.exchanges_revision, has_result(only))
    return only if sum(map(bool, signs_of_another_rollout)) <= 1 else None


def for_labels(rows: Sequence[Row], run: str | None) -> Row | None:
    """As `for_call`, but a user has picked the run, so one with another label will not do."""
    row = for_call(rows, run)
    return None if row and run and row.run and not of_run([row], run) else row


def for_file(rows: Sequence[Row], run: str | None, reward: float | None) -> Row | None:
    """As `for_labels`, but a sole trajectory without a run will do if it loses no reward."""
    if (
        len(rows) == 1
        and not (rows[0].run or rows[0].named_run)
        and rows[0].reward in (None, reward)
    ):
        return rows[0]
    return for_labels(rows, run)


def surely_for_call(rows: Sequence[Row], run: str | None) -> Row | None:
    """As `for_call`, but only one that nothing needs to be written for."""
    row = for_call(rows, run)
    return (
        row if row and (row.named_run == run if run else run is None and len(rows) == 1) else None
    )


def has_result(row: Row) -> bool:
    return bool(row.finished) or row.reward is not None


def is_earlier_rollout(row: Row, run: str) -> bool:
    """Whether labels that name this run may well be meant for a later rollout of the same name."""
    own = row.named_run or (None if row.exchanges_revision else row.run)
    return own is not None and run not in (own, row.run) and has_result(row)


def known_runs(connection: Connection) -> set[str]:
    query = sa.select(trajectories.c.run, trajectories.c.named_run).distinct()
    return {run for row in connection.execute(query) for run in row if run}
