"""A trajectory's state in a few words, for the pages and the terminal."""

from typing import NamedTuple

from tokentape.capture_store.overview import Listed
from tokentape.model.trajectory import TrajectoryInfo


class Badge(NamedTuple):
    text: str
    tone: str = ""
    """Its class in a page."""


def progress_of(info: TrajectoryInfo) -> str:
    return "finished" if info.finished else "open"


def state_badges(info: TrajectoryInfo) -> list[Badge]:
    return _that_apply(
        (Badge(progress_of(info)), True),
        (Badge("set aside"), info.set_aside),
        (Badge("calls lost", "bad"), info.has_gap),
        (Badge("not built", "bad"), info.build_error),
    )


def call_badges(row: Listed) -> list[Badge]:
    failed, faulty = row.failed_calls, row.calls_without_evidence
    return _that_apply(
        (Badge(f"{failed:,} failed", "bad"), failed),
        (Badge(f"{faulty:,} with faulty evidence", "warn"), faulty),
    )


def _that_apply(*badges: tuple[Badge, object]) -> list[Badge]:
    return [badge for badge, applies in badges if applies]
