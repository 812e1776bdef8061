"""When a trajectory counts for its group, asked of a row and in SQL."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa


def is_ready(row: Mapping[str, Any]) -> bool:
    return bool(row["finished"]) and row["reward"] is not None


def where_ready(table: sa.FromClause) -> sa.ColumnElement[bool]:
    return table.c.finished & table.c.reward.is_not(None)
