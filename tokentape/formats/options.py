"""What a format takes, and why it leaves something out."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Takes(Enum):
    """Which records a format's rows are made from."""

    ALL = auto()
    TRAINABLE = auto()
    """Those with a loss, and without what `Include` names."""
    ON_POLICY = auto()
    """Of those, the exact, sampled and unedited ones, all of one model."""
    CALLS = auto()
    """None: it reads the exchanges."""


class Include(StrEnum):
    """What the trainers' formats leave out unless it is asked for."""

    SIDE_CALLS = "side-calls"
    RETRIES = "retries"
    IMAGES = "images"


class LeftOut(StrEnum):
    """Why a record, or a whole trajectory, has no row."""

    GAP = "gap"
    BUILD_ERROR = "build_error"
    NO_RECORDS = "no_records"
    NO_ADVANTAGE = "no_advantage"
    OTHER_MODEL = "other_model"
    SIDE_CALL = "side_call"
    REPLACED_RETRY = "replaced_retry"
    IMAGES = "images"
    NO_CHAT_FORM = "no_chat_form"
    TOO_LONG = "too_long"
    LENGTH_UNKNOWN = "length_unknown"
    EDITED = "edited"
    INEXACT = "inexact"
    LOGPROBS_MISSING = "logprobs_missing"
    NO_LOSS = "no_loss"


class FormatError(ValueError):
    """The rows cannot be made as they were asked for. The message says what to do."""


@dataclass(frozen=True, slots=True)
class Wanted:
    takes: Takes
    model: str | None
    max_tokens: int | None
    """A longer record is left out whole."""
    include: frozenset[Include]
