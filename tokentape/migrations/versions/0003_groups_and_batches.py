"""Groups with a size or a deadline, batches of them, and rewards for single turns."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("trajectories", sa.Column("ready_at", sa.BigInteger(), nullable=True))
    op.add_column("trajectories", sa.Column("weight_versions", sa.LargeBinary(), nullable=True))
    op.add_column("trajectories", sa.Column("truncated", sa.Boolean(), nullable=True))
    op.add_column("exchanges", sa.Column("reward", sa.Double(), nullable=True))
    op.add_column("exchanges", sa.Column("metadata", sa.LargeBinary(), nullable=True))
    op.create_table(
        "batches",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("description", sa.LargeBinary(), nullable=False),
    )
    op.create_index("batches_by_run", "batches", ["run", "revision"])
    op.create_table(
        "batch_members",
        sa.Column(
            "batch", sa.Text(), sa.ForeignKey("batches.name", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("position", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("trajectory_id", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.LargeBinary(), nullable=False),
    )
    op.create_index("ix_batch_members_trajectory_id", "batch_members", ["trajectory_id"])
    op.create_table(
        "group_settings",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=True),
        sa.Column("deadline", sa.BigInteger(), nullable=True),
        sa.Column("has_expired", sa.Boolean(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("batch", sa.Text(), nullable=True),
    )
    op.create_index("groups_by_name", "group_settings", ["name", "run"], unique=True)
    op.create_index("groups_by_batch", "group_settings", ["batch", "run"])
    op.create_index("groups_by_revision", "group_settings", ["revision", "id"])
    op.create_index("groups_to_expire", "group_settings", ["has_expired", "deadline"])
    op.create_table(
        "weight_versions",
        sa.Column("revision", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("set_at", sa.BigInteger(), nullable=False),
    )
