"""The formats, and what a user may choose about them."""

from dataclasses import dataclass
from enum import StrEnum


class Format(StrEnum):
    RECORDS = "records"
    TRL_SFT = "trl-sft"
    TRL_GRPO = "trl-grpo"
    VERL = "verl"
    SLIME = "slime"
    TINKER = "tinker"
    ART = "art"
    OPENAI = "openai"
    EXCHANGES = "exchanges"

    @property
    def is_rl(self) -> bool:
        return self in (Format.TRL_GRPO, Format.VERL, Format.SLIME, Format.TINKER, Format.ART)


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
class FormatOptions:
    format: Format = Format.RECORDS
    model: str | None = None
    max_tokens: int | None = None
    """A longer record is left out whole."""
    include: frozenset[Include] = frozenset()
    scale_advantages: bool = False
    """Whether to divide an advantage by the standard deviation of its group's rewards."""

    def __post_init__(self) -> None:
        if self.format is Format.EXCHANGES and self.max_tokens is not None:
            raise FormatError("The format exchanges is lossless, so it takes no token limit.")
