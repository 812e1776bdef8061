"""Times are whole microseconds since the epoch inside, and ISO 8601 in UTC outside.

They order turns, restarts and deletions across machines, so `now` is not this machine's wall
clock. It runs on the monotonic clock, and once the process has a store, it follows the store's.
"""

import time
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
DAY_SECONDS = 86_400
DAY = DAY_SECONDS * SECOND
LONGEST_LEAD = DAY
"""A clock that is this far ahead of the store's was wrong, and is set back."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SLOWED_BY_ONE_IN = 1000  # Ten times what a quartz drifts.


def elapsed() -> int:
    """Read a clock that nobody sets. Only differences within one process mean anything."""
    return time.monotonic_ns() // 1000


def wall() -> int:
    return time.time_ns() // 1000


class _Clock:
    def __init__(self) -> None:
        self._has_followed = False
        # The time, what `elapsed` was then, and how much it has to lose. One value, for threads.
        self._setting = (wall(), elapsed(), 0)

    def now(self) -> int:
        moment = self._time_at(elapsed())
        if not self._has_followed and (on_wall := wall()) > moment + SECOND:
            # The monotonic clock stands still while a machine sleeps.
            self._setting = (moment := on_wall, elapsed(), 0)
        return moment

    def follow(self, earliest: int, latest: int) -> None:
        """Take note that the store's time is now between these two.

        Only the first time can set this clock back. Later it runs slow until the store's has
        caught up, so that what happens later is stamped later.
        """
        at = elapsed()
        moment = max(self._time_at(at), earliest)
        if not self._has_followed or moment - latest > LONGEST_LEAD:
            moment = min(moment, latest)
        self._setting, self._has_followed = (moment, at, max(moment - latest, 0)), True

    def _time_at(self, at: int) -> int:
        moment, set_at, lead = self._setting
        return moment + at - set_at - min(lead, (at - set_at) // _SLOWED_BY_ONE_IN)


_clock = _Clock()


def now() -> int:
    return _clock.now()


def follow(earliest: int, latest: int) -> None:
    _clock.follow(earliest, latest)


def to_iso(moment: int) -> str:
    text = (_EPOCH + timedelta(microseconds=moment)).isoformat(timespec="microseconds")
    return text.replace("+00:00", "Z")


def from_iso(text: str) -> int:
    """Read a date or a time. One without an offset is in UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not an ISO 8601 time such as 2026-03-01 or 2026-03-01T12:00:00Z"
        ) from None
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(microseconds=1)
