"""Choosing the groups of a batch, and reading its members."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, partial

from sqlalchemy import Connection

from tokentape.capture_store import batches, groups
from tokentape.capture_store.controls import WEIGHT_VERSION, get_control
from tokentape.capture_store.database import Database
from tokentape.capture_store.database import batches as in_parts
from tokentape.capture_store.naming import Row
from tokentape.capture_store.records import NO_RECORD
from tokentape.capture_store.weight_versions import VersionHistory
from tokentape.formats.registry import FormatOptions
from tokentape.formats.selection import Baseline, TrajectoryData
from tokentape.model import clock
from tokentape.model.jsonio import JsonObject
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.worker.builder import BuildPendingError
from tokentape.worker.reader import RecordReader, growing_parts


class Skipped(StrEnum):
    """Why a batch passed over a complete group. The group stays free."""

    TOO_STALE = "too_stale"
    UNKNOWN_VERSION = "unknown_version"
    EQUAL_REWARDS = "equal_rewards"
    NO_RECORDS = "no_records"
    BUILD_PENDING = "build_pending"


@dataclass(frozen=True, slots=True)
class Order:
    name: str
    run: str | None
    groups: int
    max_staleness: int | None = None
    skip_equal_rewards: bool = False


class NoCurrentVersionError(ValueError):
    """Staleness cannot be counted."""


class TooFewError(Exception):
    def __init__(self, usable: int, skipped: dict[str, int]) -> None:
        self.usable, self.skipped = usable, skipped


def take_batch(reader: RecordReader, order: Order) -> JsonObject:
    """Return the batch of this name, taking it now if there is none. Or raise TooFewError."""
    database, awaited = reader.database, set[str]()
    groups.expire_groups(database)
    while True:
        with database.reading() as connection:
            if stored := batches.find_batch(connection, order.name):
                return stored
            description, unbuilt = _choose(connection, order, awaited)
            ids = [key for group in description["groups"] for key in group["trajectory_ids"]]
            parts = in_parts([] if unbuilt else ids)
            snapshots = [one for part in parts for one in batches.snapshots(connection, part)]
        awaited.update(unbuilt)
        for key in unbuilt:
            with suppress(BuildPendingError):
                reader.read(key, NO_RECORD)
        if snapshots:
            with database.writing() as write:
                if batches.save_batch(write, description, snapshots):
                    return description


def _choose(
    connection: Connection, order: Order, awaited: set[str]
) -> tuple[JsonObject, list[str]]:
    """Return a batch's description, and the members to build before it can be trusted."""
    versions = VersionHistory(connection, get_control(connection, WEIGHT_VERSION))
    if order.max_staleness is not None and versions.current is None:
        raise NoCurrentVersionError
    skipped: Counter[str] = Counter()
    usable = []
    for name, members in groups.free_groups(connection, order.run).items():
        staleness = versions.staleness_of(members)
        if why := _why_not(order, members, staleness, awaited):
            skipped[why.value] += 1
        else:
            usable.append((name, members, staleness))
    chosen, is_short = usable[: order.groups], len(usable) < order.groups
    # Counting what is skipped takes all groups' records. Only once, since more keep coming.
    needed = usable if order.max_staleness is not None and not awaited else chosen
    unbuilt = [one.id for _, members, _ in needed for one in members if one.stale]
    if is_short and (awaited or not unbuilt):
        raise TooFewError(len(usable), dict(skipped))
    description = {
        "name": order.name,
        "run": order.run,
        "created_at": clock.to_iso(clock.now()),
        "weight_version": versions.current,
        "max_staleness": order.max_staleness,
        "skipped": dict(skipped),
        "groups": [
            {
                "id": name,
                "trajectory_ids": [member.id for member in members],
                "rewards": [member.reward for member in members],
                "staleness": staleness,
            }
            for name, members, staleness in chosen
        ],
    }
    return description, unbuilt


def _why_not(
    order: Order, members: Sequence[Row], staleness: int | None, awaited: set[str]
) -> Skipped | None:
    if order.skip_equal_rewards and len({member.reward for member in members}) == 1:
        return Skipped.EQUAL_REWARDS
    if unbuilt := {member.id for member in members if member.stale}:
        return Skipped.BUILD_PENDING if unbuilt & awaited else None
    if not any(member.record_count for member in members):
        return Skipped.NO_RECORDS
    if order.max_staleness is None:
        return None
    if staleness is None:
        return Skipped.UNKNOWN_VERSION
    return Skipped.TOO_STALE if staleness > order.max_staleness else None


def members_of(
    database: Database, description: JsonObject, options: FormatOptions, start: int
) -> Iterator[tuple[int, TrajectoryData]]:
    """Yield what each member's rows are made from, with its position, from `start` on."""
    groups_of = {key: group for group in description["groups"] for key in group["trajectory_ids"]}
    baseline_of = cache(Baseline.of)
    for part in growing_parts(list(enumerate(groups_of))[start:]):
        with database.reading() as connection:
            found = batches.read_members(connection, description["name"], [k for _, k in part])
        for position, key in part:
            if (built := found.pop(0)) is None:
                yield position, TrajectoryData(TrajectoryInfo(key), [], is_deleted=True)
                continue
            source, baseline = TrajectoryData(*built), baseline_of(tuple(groups_of[key]["rewards"]))
            if baseline and (reward := built.trajectory.reward) is not None:
                source.advantage = baseline.advantage(reward, scaled=options.scale_advantages)
            source.members = partial(_group_of, database, description["name"], groups_of[key])
            yield position, source


def _group_of(database: Database, batch: str, group: JsonObject) -> Iterator[TrajectoryData]:
    for part in growing_parts(group["trajectory_ids"]):
        with database.reading() as connection:
            found = batches.read_members(connection, batch, part)
        yield from (TrajectoryData(*built) for built in found if built)
