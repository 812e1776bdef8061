"""A name may stand for a trajectory in each run, and a trajectory may be restarted."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("trajectories", sa.Column("name", sa.Text(), nullable=True))
    op.add_column("trajectories", sa.Column("named_run", sa.Text(), nullable=True))
    op.add_column("trajectories", sa.Column("restarted_at", sa.BigInteger(), nullable=True))
    op.add_column("trajectories", sa.Column("set_aside", sa.Text(), nullable=True))
    op.add_column("tombstones", sa.Column("run", sa.Text(), nullable=True))
    op.create_index("trajectories_by_name", "trajectories", ["name"])
    # What the calls named was not stored, and the label is what they gave unless it was changed.
    op.execute("UPDATE trajectories SET named_run = run WHERE exchanges_revision > 0")
