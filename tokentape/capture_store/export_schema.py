"""The tables of export cursors."""

from sqlalchemy import Column, LargeBinary, Table, Text

from tokentape.capture_store.schema import metadata

export_cursors = Table(
    "export_cursors",
    metadata,
    Column("name", Text, primary_key=True),
    Column("state", LargeBinary, nullable=False),
)
