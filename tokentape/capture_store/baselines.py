"""The advantages of stored trajectories."""

from functools import lru_cache

import sqlalchemy as sa

from tokentape.capture_store.database import Database
from tokentape.capture_store.schema import trajectories
from tokentape.formats.advantages import Baseline
from tokentape.formats.registry import FormatOptions

_REMEMBERED_GROUPS = 4096


class Baselines:
    """Remembers recent groups, so it serves one export or one page and no longer."""

    def __init__(self, database: Database, options: FormatOptions) -> None:
        self._database, self._options = database, options
        self._baseline = lru_cache(_REMEMBERED_GROUPS)(self._read)

    def advantage(self, run: str | None, group: str | None, reward: float | None) -> float | None:
        """Compare with all rewarded members. A filter chooses rows, and does not move the mean."""
        if group is None or reward is None or not self._options.format.is_rl:
            return None
        baseline = self._baseline(run, group)
        scaled = self._options.scale_advantages
        return baseline.advantage(reward, scaled=scaled) if baseline else None

    def _read(self, run: str | None, group: str) -> Baseline | None:
        reward = trajectories.c.reward
        query = sa.select(reward).filter_by(run=run, group_name=group).where(reward.is_not(None))
        with self._database.reading() as connection:
            return Baseline.of(connection.scalars(query).all())
