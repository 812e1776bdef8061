"""The tables of export cursors."""

from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, Table, Text

from tokentape.capture_store.schema import metadata

export_cursors = Table(
    "export_cursors",
    metadata,
    Column("name", Text, primary_key=True),
    Column("state", LargeBinary, nullable=False),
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
