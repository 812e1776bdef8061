"""The tables. Times are microseconds since the epoch. What users wrote is bytes, not SQL text."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.types import UserDefinedType

REVISION = "0004"
"""The newest Alembic revision. Naming it here spares most starts the import of Alembic."""

OWN_INDEXES = ("passage_index", "trajectories_to_index")
"""A full-text and a partial index. Only the migrations have them, in each database's terms."""

metadata = MetaData()


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _owner(name: str, target: str, **options: Any) -> Column[str]:
    return Column(name, Text, ForeignKey(target, ondelete="CASCADE"), nullable=False, **options)


class _TsVector(UserDefinedType[str]):
    """SQLAlchemy's own would have every process import the PostgreSQL dialect."""

    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "TSVECTOR"


# One row. Every write begins by raising it, so writers take turns and commit in revision order.
revision_counter = Table("revision_counter", metadata, _required("value", BigInteger))

trajectories = Table(
    "trajectories",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run", Text),
    Column("group_name", Text),
    Column("reward", Double),
    Column("metrics", LargeBinary),
    Column("metadata", LargeBinary),
    _required("finished", Boolean, default=False),
    _required("has_gap", Boolean, default=False),
    _required("created_at", BigInteger),
    _required("updated_at", BigInteger),
    _required("revision", BigInteger),
    # The revision at which its exchanges last changed, and the one that the records were built of.
    _required("exchanges_revision", BigInteger, default=0),
    _required("built_revision", BigInteger, default=0),
    _required("stale", Boolean, default=False),
    _required("leased_until", BigInteger, default=0),
    # How many workers have taken it since it was last built.
    _required("leases", Integer, default=0),
    _required("record_count", Integer, default=0),
    Column("build_error", Text),
    # Null where the id is the name.
    Column("name", Text),
    # The run that its calls name. Unlike the label `run`, it never changes.
    Column("named_run", Text),
    Column("restarted_at", BigInteger),
    Column("set_aside", Text),
    # When it last came to be both finished and rewarded.
    Column("ready_at", BigInteger),
    # Those that sampled its records, each with a time, for choosing batches without reading calls.
    Column("weight_versions", LargeBinary),
    Column("truncated", Boolean),
    # The store's revision when its exchanges were last read for its passages and generations.
    _required("indexed_revision", BigInteger, server_default="0"),
    # Of all its records.
    _required("token_count", BigInteger, server_default="0"),
    Index("trajectories_by_name", "name"),
    Index("trajectories_by_creation", "created_at", "id"),
    Index("trajectories_by_revision", "revision", "id"),
    Index("trajectories_by_run", "run", "created_at"),
    Index("trajectories_by_group", "group_name", "run", "revision"),
    Index("trajectories_to_build", "stale", "updated_at"),
)

# A digest of each metadata key with its value, which any database can index.
trajectory_tags = Table(
    "trajectory_tags",
    metadata,
    Column("tag", BigInteger, primary_key=True, autoincrement=False),
    _owner("trajectory_id", "trajectories.id", primary_key=True, index=True),
)

trajectory_metrics = Table(
    "trajectory_metrics",
    metadata,
    _owner("trajectory_id", "trajectories.id", primary_key=True),
    # A digest of its name.
    Column("tag", BigInteger, primary_key=True, autoincrement=False),
    _required("value", Double),
    sqlite_with_rowid=False,
)

trajectory_aliases = Table(
    "trajectory_aliases",
    metadata,
    Column("alias", Text, primary_key=True),
    _owner("trajectory_id", "trajectories.id", index=True),
    # The exchange for which the alias was made up. The alias follows it if it moves again.
    _required("exchange_id", Text),
)

# Keeps a journal that is replayed from bringing a deleted trajectory back.
tombstones = Table(
    "tombstones",
    metadata,
    Column("trajectory_id", Text, primary_key=True),
    _required("deleted_at", BigInteger),
    # It does not stop the calls of another run.
    Column("run", Text),
)

exchanges = Table(
    "exchanges",
    metadata,
    Column("id", Text, primary_key=True),
    _owner("trajectory_id", "trajectories.id"),
    Column("parent_id", Text, index=True),
    # Whether it is the successor of its parent, and not a failed call or a second branch.
    _required("succeeds_parent", Boolean),
    _required("grouped_by", Text),
    _required("grouping_tie", Boolean),
    Column("thread", Text),
    _required("origin", Text),
    _required("caller", Text),
    _required("protocol", Text),
    Column("model", Text),
    _required("status", Text),
    Column("evidence_problem", Text),
    Column("response_id", Text, index=True),
    _required("started_at", BigInteger),
    _required("ended_at", BigInteger),
    Column("reward", Double),
    Column("metadata", LargeBinary),
    Index("exchanges_by_trajectory", "trajectory_id", "started_at", "id"),
    Index("exchanges_by_model", "model", "trajectory_id"),
)

exchange_bodies = Table(
    "exchange_bodies",
    metadata,
    _owner("exchange_id", "exchanges.id", primary_key=True),
    # The exchange against which `patches` were made, and the work of applying the whole chain.
    Column("base_id", Text, index=True),
    _required("chain_cost", BigInteger),
    _required("own", LargeBinary),
    _required("patches", LargeBinary),
)

offered_keys = Table(
    "offered_keys",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    _owner("exchange_id", "exchanges.id", primary_key=True, index=True),
    sqlite_with_rowid=False,
)

# Kept only while an exchange's true parent may still be in another replica's journal.
sought_keys = Table(
    "sought_keys",
    metadata,
    _owner("exchange_id", "exchanges.id", primary_key=True),
    Column("rank", Integer, primary_key=True, autoincrement=False),
    _required("key", BigInteger, index=True),
    _required("conclusive", Boolean),
    _required("must_be_unique", Boolean),
)

records = Table(
    "records",
    metadata,
    _owner("trajectory_id", "trajectories.id", primary_key=True),
    Column("ordinal", Integer, primary_key=True, autoincrement=False),
    _required("id", Text),
    Column("model", Text),
    _required("token_count", Integer),
    _required("loss_token_count", Integer),
    Column("split_kind", Text),
    # How many of its tokens an earlier record of the trajectory already holds.
    _required("repeated_token_count", Integer),
    Column("attribution_failure", Text),
    # Patches against the record before it.
    _required("layout", LargeBinary),
)

# What SQL cannot read from an exchange's body. The rows are written with the search index.
generations = Table(
    "generations",
    metadata,
    _owner("exchange_id", "exchanges.id", primary_key=True),
    Column("ordinal", Integer, primary_key=True, autoincrement=False),
    Column("prompt_tokens", Integer),
    Column("completion_tokens", Integer),
    Column("finish_reason", Text),
    Column("first_byte_at", BigInteger),
    sqlite_with_rowid=False,
)

# A stretch of a trajectory's text, as search terms.
passages = Table(
    "passages",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    _owner("trajectory_id", "trajectories.id", index=True),
    _required("digest", BigInteger),
    # On SQLite each term once, compressed: what a trigger needs to take it out of the index.
    _required("terms", _TsVector().with_variant(LargeBinary, "sqlite")),
)

images = Table(
    "images",
    metadata,
    Column("sha256", LargeBinary, primary_key=True),
    _required("data", LargeBinary),
)

image_uses = Table(
    "image_uses",
    metadata,
    _owner("exchange_id", "exchanges.id", primary_key=True),
    Column("sha256", LargeBinary, ForeignKey("images.sha256"), primary_key=True, index=True),
    sqlite_with_rowid=False,
)

# A group has a row once it is given a size or a deadline. Here and below, no run is "".
group_settings = Table(
    "group_settings",
    metadata,
    Column("id", Text, primary_key=True),
    _required("run", Text),
    _required("name", Text),
    Column("size", Integer),
    Column("deadline", BigInteger),
    _required("has_expired", Boolean, default=False),
    _required("revision", BigInteger),
    Column("batch", Text),
    Index("groups_by_name", "name", "run", unique=True),
    Index("groups_by_batch", "batch", "run"),
    Index("groups_by_revision", "revision", "id"),
    Index("groups_to_expire", "has_expired", "deadline"),
)

batches = Table(
    "batches",
    metadata,
    Column("name", Text, primary_key=True),
    _required("run", Text),
    _required("revision", BigInteger),
    _required("description", LargeBinary),
    Index("batches_by_run", "run", "revision"),
)

batch_members = Table(
    "batch_members",
    metadata,
    _owner("batch", "batches.name", primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    # No foreign key, since a member stays when its calls are merged into another trajectory.
    _required("trajectory_id", Text, index=True),
    _required("snapshot", LargeBinary),
)

# Each time that the weight version was set.
weight_versions = Table(
    "weight_versions",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    _required("name", Text),
    _required("set_at", BigInteger),
)

# What an administrator has set for all replicas: a pause, the weight version, pins, upstreams.
controls = Table(
    "controls",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", LargeBinary),
    _required("revision", BigInteger, index=True),
)

replicas = Table(
    "replicas",
    metadata,
    Column("id", Text, primary_key=True),
    _required("journal_id", Text),
    _required("seen_at", BigInteger),
    # It has applied the controls up to this revision, and drained its journal if one asked to.
    _required("acknowledged", BigInteger),
    _required("in_flight", Integer),
)


export_cursors = Table(
    "export_cursors",
    metadata,
    Column("name", Text, primary_key=True),
    _required("state", LargeBinary),
)

# What a cursor last wrote of each trajectory. A mark outlives its trajectory until a run has told
# of the loss, so it has no foreign key.
export_marks = Table(
    "export_marks",
    metadata,
    Column("cursor_name", Text, primary_key=True),
    # Whether it belongs to a run that is not published yet.
    Column("pending", Boolean, primary_key=True),
    Column("trajectory_id", Text, primary_key=True),
    # The trajectory's own revision, and the one on its rows. Null once the rows are withdrawn.
    Column("seen_revision", BigInteger),
    Column("written_revision", BigInteger),
    Column("advantage", Double),
    sqlite_with_rowid=False,
)

# What a cursor knows of all that it has written, also once the trajectories are pruned.
export_notes = Table(
    "export_notes",
    metadata,
    Column("cursor_name", Text, primary_key=True),
    Column("pending", Boolean, primary_key=True),
    Column("name", Text, primary_key=True),
    # Null in a pending note that removes one.
    Column("value", Text),
    sqlite_with_rowid=False,
)
