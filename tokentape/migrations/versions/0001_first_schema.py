"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table("revision_counter", sa.Column("value", sa.BigInteger(), nullable=False))
    op.create_table(
        "tombstones",
        sa.Column("trajectory_id", sa.Text(), nullable=False),
        sa.Column("deleted_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("trajectory_id"),
    )
    op.create_table(
        "trajectories",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("run", sa.Text(), nullable=True),
        sa.Column("group_name", sa.Text(), nullable=True),
        sa.Column("reward", sa.Double(), nullable=True),
        sa.Column("metrics", sa.LargeBinary(), nullable=True),
        sa.Column("metadata", sa.LargeBinary(), nullable=True),
        sa.Column("finished", sa.Boolean(), nullable=False),
        sa.Column("has_gap", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.BigInteger(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("exchanges_revision", sa.BigInteger(), nullable=False),
        sa.Column("built_revision", sa.BigInteger(), nullable=False),
        sa.Column("stale", sa.Boolean(), nullable=False),
        sa.Column("leased_until", sa.BigInteger(), nullable=False),
        sa.Column("leases", sa.Integer(), nullable=False),
        sa.Column("record_count", sa.Integer(), nullable=False),
        sa.Column("build_error", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("trajectories_by_creation", "trajectories", ["created_at", "id"], unique=False)
    op.create_index(
        "trajectories_by_group", "trajectories", ["group_name", "run", "revision"], unique=False
    )
    op.create_index("trajectories_by_revision", "trajectories", ["revision", "id"], unique=False)
    op.create_index("trajectories_by_run", "trajectories", ["run", "created_at"], unique=False)
    op.create_index("trajectories_to_build", "trajectories", ["stale", "updated_at"], unique=False)
    op.create_table(
        "exchanges",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("trajectory_id", sa.Text(), nullable=False),
        sa.Column("parent_id", sa.Text(), nullable=True),
        sa.Column("succeeds_parent", sa.Boolean(), nullable=False),
        sa.Column("grouped_by", sa.Text(), nullable=False),
        sa.Column("grouping_tie", sa.Boolean(), nullable=False),
        sa.Column("thread", sa.Text(), nullable=True),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("caller", sa.Text(), nullable=False),
        sa.Column("protocol", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("evidence_problem", sa.Text(), nullable=True),
        sa.Column("response_id", sa.Text(), nullable=True),
        sa.Column("started_at", sa.BigInteger(), nullable=False),
        sa.Column("ended_at", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["trajectory_id"], ["trajectories.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("exchanges_by_model", "exchanges", ["model", "trajectory_id"], unique=False)
    op.create_index(
        "exchanges_by_trajectory", "exchanges", ["trajectory_id", "started_at", "id"], unique=False
    )
    op.create_index(op.f("ix_exchanges_parent_id"), "exchanges", ["parent_id"], unique=False)
    op.create_index(op.f("ix_exchanges_response_id"), "exchanges", ["response_id"], unique=False)
    op.create_table(
        "records",
        sa.Column("trajectory_id", sa.Text(), nullable=False),
        sa.Column("ordinal", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=True),
        sa.Column("token_count", sa.Integer(), nullable=False),
        sa.Column("loss_token_count", sa.Integer(), nullable=False),
        sa.Column("split_kind", sa.Text(), nullable=True),
        sa.Column("repeated_token_count", sa.Integer(), nullable=False),
        sa.Column("attribution_failure", sa.Text(), nullable=True),
        sa.Column("layout", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["trajectory_id"], ["trajectories.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("trajectory_id", "ordinal"),
    )
    op.create_table(
        "trajectory_aliases",
        sa.Column("alias", sa.Text(), nullable=False),
        sa.Column("trajectory_id", sa.Text(), nullable=False),
        sa.Column("exchange_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["trajectory_id"], ["trajectories.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("alias"),
    )
    op.create_index(
        op.f("ix_trajectory_aliases_trajectory_id"),
        "trajectory_aliases",
        ["trajectory_id"],
        unique=False,
    )
    op.create_table(
        "trajectory_tags",
        sa.Column("tag", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("trajectory_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["trajectory_id"], ["trajectories.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tag", "trajectory_id"),
    )
    op.create_index(
        op.f("ix_trajectory_tags_trajectory_id"), "trajectory_tags", ["trajectory_id"], unique=False
    )
    op.create_table(
        "exchange_bodies",
        sa.Column("exchange_id", sa.Text(), nullable=False),
        sa.Column("base_id", sa.Text(), nullable=True),
        sa.Column("chain_cost", sa.BigInteger(), nullable=False),
        sa.Column("own", sa.LargeBinary(), nullable=False),
        sa.Column("patches", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["exchange_id"], ["exchanges.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("exchange_id"),
    )
    op.create_index(
        op.f("ix_exchange_bodies_base_id"), "exchange_bodies", ["base_id"], unique=False
    )
    op.create_table(
        "offered_keys",
        sa.Column("key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("exchange_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["exchange_id"], ["exchanges.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", "exchange_id"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        op.f("ix_offered_keys_exchange_id"), "offered_keys", ["exchange_id"], unique=False
    )
    op.create_table(
        "sought_keys",
        sa.Column("exchange_id", sa.Text(), nullable=False),
        sa.Column("rank", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("key", sa.BigInteger(), nullable=False),
        sa.Column("conclusive", sa.Boolean(), nullable=False),
        sa.Column("must_be_unique", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["exchange_id"], ["exchanges.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("exchange_id", "rank"),
    )
    op.create_index(op.f("ix_sought_keys_key"), "sought_keys", ["key"], unique=False)
    op.create_table(
        "controls",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", sa.LargeBinary(), nullable=True),
        sa.Column("revision", sa.BigInteger(), nullable=False, index=True),
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("journal_id", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.BigInteger(), nullable=False),
        sa.Column("acknowledged", sa.BigInteger(), nullable=False),
        sa.Column("in_flight", sa.Integer(), nullable=False),
    )
    op.create_table(
        "export_cursors",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("state", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "export_marks",
        sa.Column("cursor_name", sa.Text(), primary_key=True),
        sa.Column("pending", sa.Boolean(), primary_key=True),
        sa.Column("trajectory_id", sa.Text(), primary_key=True),
        sa.Column("seen_revision", sa.BigInteger()),
        sa.Column("written_revision", sa.BigInteger()),
        sa.Column("advantage", sa.Double()),
        sqlite_with_rowid=False,
    )
    op.execute("INSERT INTO revision_counter (value) VALUES (0)")
