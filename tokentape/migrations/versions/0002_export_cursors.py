"""What each export cursor has written."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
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
