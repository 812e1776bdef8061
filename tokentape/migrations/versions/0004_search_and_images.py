"""The search index, what lists filter and sort by, and images."""

import hashlib
import json
import sys

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import TSVECTOR

revision = "0004"
down_revision = "0003"

_UNINDEXED = sa.text("indexed_revision < exchanges_revision")


def _owner(name: str, target: str, *, primary_key: bool = True) -> sa.Column[str]:
    key = sa.ForeignKey(target, ondelete="CASCADE")
    return sa.Column(name, sa.Text(), key, nullable=False, primary_key=primary_key)


def upgrade() -> None:
    _add_search()
    _add_lengths()
    _add_metrics()
    _add_images()
    _add_export_notes()


def _add_search() -> None:
    # With 0, every trajectory that has calls waits to be indexed.
    op.add_column(
        "trajectories",
        sa.Column("indexed_revision", sa.BigInteger(), nullable=False, server_default="0"),
    )
    op.create_index(
        "trajectories_to_index",
        "trajectories",
        ["updated_at"],
        sqlite_where=_UNINDEXED,
        postgresql_where=_UNINDEXED,
    )
    op.create_table(
        "generations",
        _owner("exchange_id", "exchanges.id"),
        sa.Column("ordinal", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("prompt_tokens", sa.Integer(), nullable=True),
        sa.Column("completion_tokens", sa.Integer(), nullable=True),
        sa.Column("finish_reason", sa.Text(), nullable=True),
        sa.Column("first_byte_at", sa.BigInteger(), nullable=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "passages",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        _owner("trajectory_id", "trajectories.id", primary_key=False),
        sa.Column("digest", sa.BigInteger(), nullable=False),
        sa.Column("terms", TSVECTOR().with_variant(sa.LargeBinary(), "sqlite"), nullable=False),
    )
    op.create_index("ix_passages_trajectory_id", "passages", ["trajectory_id"])
    if op.get_bind().dialect.name == "postgresql":
        op.execute("CREATE INDEX passage_index ON passages USING gin (terms)")
        # A phrase is checked against each row that has its terms, which TOAST would slow down.
        op.execute("ALTER TABLE passages SET (toast_tuple_target = 8160)")
        return
    # With `columnsize=0` it could not be scanned, and DuckDB would fail to list the tables.
    op.execute("CREATE VIRTUAL TABLE passage_index USING fts5(terms, content='', tokenize='ascii')")
    op.execute(
        "CREATE TRIGGER passage_deleted AFTER DELETE ON passages BEGIN "
        "INSERT INTO passage_index (passage_index, rowid, terms) "
        "VALUES ('delete', old.id, CAST(decompress(old.terms) AS TEXT)); END"
    )


def _add_lengths() -> None:
    op.add_column(
        "trajectories",
        sa.Column("token_count", sa.BigInteger(), nullable=False, server_default="0"),
    )
    op.execute(
        "UPDATE trajectories SET token_count = (SELECT coalesce(sum(records.token_count), 0) "
        "FROM records WHERE trajectory_id = trajectories.id) WHERE record_count > 0"
    )


def _add_metrics() -> None:
    table = op.create_table(
        "trajectory_metrics",
        _owner("trajectory_id", "trajectories.id"),
        sa.Column("tag", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("value", sa.Double(), nullable=False),
        sqlite_with_rowid=False,
    )
    query = "SELECT id, metrics FROM trajectories WHERE id > :after AND metrics IS NOT NULL"
    page, after, most = sa.text(f"{query} ORDER BY id LIMIT 1000"), "", sys.float_info.max
    while found := op.get_bind().execute(page, {"after": after}).all():
        rows = [
            {"trajectory_id": key, "tag": _tag(name), "value": float(max(-most, min(value, most)))}
            for key, metrics in found
            for name, value in json.loads(metrics).items()
            if isinstance(value, int | float)
        ]
        op.bulk_insert(table, rows)
        after = found[-1].id


def _tag(name: str) -> int:
    digest = hashlib.blake2b(f"{len(name)}:{name}".encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)


def _add_images() -> None:
    op.create_table(
        "images",
        sa.Column("sha256", sa.LargeBinary(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "image_uses",
        _owner("exchange_id", "exchanges.id"),
        sa.Column("sha256", sa.LargeBinary(), sa.ForeignKey("images.sha256"), primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_image_uses_sha256", "image_uses", ["sha256"])


def _add_export_notes() -> None:
    op.create_table(
        "export_notes",
        sa.Column("cursor_name", sa.Text(), primary_key=True),
        sa.Column("pending", sa.Boolean(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", sa.Text(), nullable=True),
        sqlite_with_rowid=False,
    )
