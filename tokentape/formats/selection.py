"""Which records of a trajectory become rows, and which of their tokens are trained.

A generation is trained in the first record that is kept and holds it. So leaving a record out
passes its shared turns on to the next one, and never trains a turn twice.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentape.engines.base import version_names
from tokentape.engines.samples import Sample
from tokentape.engines.sampling import truncates
from tokentape.formats.images import Carrier
from tokentape.model.exchange import GRAMMAR, Exchange
from tokentape.model.images import MediaKind, Medium, bytes_in, data_url, is_data_url
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import is_of_model
from tokentape.model.record import (
    REPLACED_RETRY,
    LazyRecords,
    Record,
    RecordHead,
    TokenFlag,
    imitation_mask,
)
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.failures import AttributionFailure
from tokentape.tokenization.images import ImageDescriber, sent_urls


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


class Caveat(StrEnum):
    """What a trainer should know of a row. Such rows are counted, or left out on request."""

    GRAMMAR = "grammar"
    TRUNCATION = "truncation"
    NO_WEIGHT_VERSION = "no_weight_version"
    IMAGE_RANGES_UNKNOWN = "image_ranges_unknown"


class LeftOut(StrEnum):
    """Why a record, or a whole trajectory, has no row."""

    GAP = "gap"
    SET_ASIDE = "set_aside"
    DELETED = "deleted"
    BUILD_ERROR = "build_error"
    BUILD_PENDING = "build_pending"
    NO_RECORDS = "no_records"
    NO_ADVANTAGE = "no_advantage"
    NO_GROUP = "no_group"
    NO_REWARD = "no_reward"
    SEVERAL_CONVERSATIONS = "several_conversations"
    OTHER_PROMPT = "other_prompt"
    EQUAL_REWARDS = "equal_rewards"
    SAME_REPLIES = "same_replies"
    CUT_SHORT = "cut_short"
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
    SENSITIVE = "sensitive"
    NOT_RENDERED = "not_rendered"
    DUPLICATE = "duplicate"
    SPLIT_CONFLICT = "split_conflict"
    GRAMMAR = "grammar"
    TRUNCATION = "truncation"
    NO_WEIGHT_VERSION = "no_weight_version"
    IMAGE_RANGES_UNKNOWN = "image_ranges_unknown"
    IMAGE_BY_ADDRESS = "image_by_address"
    IMAGE_BY_ID = "image_by_id"
    IMAGE_UNREADABLE = "image_unreadable"
    IMAGES_UNPROVED = "images_unproved"
    IMAGES_UNSUPPORTED = "images_unsupported"
    AUDIO = "audio"
    VIDEO = "video"
    FILE = "file"


class FormatError(ValueError):
    """The rows cannot be made as they were asked for. The message says what to do."""


@dataclass(frozen=True, slots=True)
class Wanted:
    takes: Takes
    model: str | None
    max_tokens: int | None
    """A longer record is left out whole."""
    include: frozenset[Include]
    exclude: frozenset[Caveat] = frozenset()
    carrier: Carrier | None = None
    """How the rows carry images, if those are included and they can."""


GenerationKey = tuple[str, int]
"""An exchange's id, and a generation's index in it."""

# An engine looks these up in its cache, and may then not read the bytes that came with them.
_IMAGE_IDS = ("uuid", "content_hash")


@dataclass(slots=True)
class TrajectoryData:
    """All that the rows of one trajectory are made from."""

    trajectory: TrajectoryInfo
    records: Sequence[Record]
    exchanges: Mapping[str, Exchange] = field(default_factory=dict)
    """By id, oldest first."""
    advantage: float | None = None
    is_pending: bool = False
    """Whether it has no records only because they are not built yet."""
    is_deleted: bool = False
    """Of a batch's member."""
    members: Callable[[], Iterable["TrajectoryData"]] | None = None
    """Reads its group, for `dpo`. Whoever changes or withholds a conversation does so here too."""
    standing: float | None = None
    """Changes whenever the rest of its group would change its rows."""

    def last_sample(self, record: Record) -> Sample:
        """Its request holds all of the record's conversation."""
        last = record.generations[-1]
        return Sample.of(self.exchanges[last.exchange_id], last.index)

    def heads(self) -> Iterator[Record | RecordHead]:
        records = self.records
        return records.heads() if isinstance(records, LazyRecords) else iter(records)


@dataclass(slots=True)
class Material:
    """What a format is given of one trajectory."""

    source: TrajectoryData
    wanted: Wanted
    records: Iterable[Record]
    """Those that `select` keeps. They come once, one at a time."""
    left_out: Counter[LeftOut]
    groups: MutableMapping[tuple[str | None, str | None], Any] = field(default_factory=dict)
    """Where a format keeps what it has made of a run's group, for the next member."""

    def images_of(self, record: Record) -> JsonObject:
        """Return the columns that carry a record's images, if they are wanted."""
        if self.wanted.carrier is None:
            return {}
        urls = sent_urls(self.source.last_sample(record)) if record.images else []
        pictures = [data_url(data) if data else None for data in map(bytes_in, urls)]
        return self.wanted.carrier.values(record, pictures)


def select(
    source: TrajectoryData,
    wanted: Wanted,
    left_out: Counter[LeftOut],
    verdicts: list[bool] | None = None,
) -> Iterator[Record]:
    """Yield the records that are kept, each with the generations that it trains marked so.

    `verdicts` says which records so far were kept. This goes on after them, and adds to it.
    """
    verdicts = [] if verdicts is None else verdicts
    taken: set[GenerationKey] = {
        (generation.exchange_id, generation.index)
        for is_kept, head in zip(verdicts, source.heads(), strict=False)
        for generation in (head.generations if is_kept else ())
    }
    for ordinal in range(len(verdicts), len(source.records)):
        record, generations = source.records[ordinal], []
        for generation in record.generations:
            is_free = (generation.exchange_id, generation.index) not in taken
            trained = is_free and _is_wanted(source, generation.exchange_id, wanted)
            generations.append(replace(generation, trained=trained))
        kept = replace(record, generations=generations)
        if Include.IMAGES in wanted.include and generations and not kept.images:
            # It may have been built before records had images.
            kept.images = ImageDescriber().describe(source.last_sample(kept))
        reason = _why_not(kept, source, wanted)
        verdicts.append(reason is None)
        if reason:
            left_out[reason] += 1
        else:
            taken |= {(g.exchange_id, g.index) for g in generations}
            yield kept


def named(counts: Counter[LeftOut] | Counter[Caveat]) -> dict[str, int]:
    """With other keys than plain strings, orjson would leave a whole page to the slow encoder."""
    return {str(name): count for name, count in counts.items()}


def caveats_of(record: Record, takes: Takes) -> list[Caveat]:
    """How a token was drawn matters only to RL."""
    trained = [g for g in record.generations if g.trained and takes is Takes.ON_POLICY]
    holds = {
        Caveat.GRAMMAR: any(GRAMMAR in g.sampling for g in trained),
        Caveat.TRUNCATION: any(truncates(g.sampling) for g in trained),
        Caveat.NO_WEIGHT_VERSION: any(None in version_names(g.weight_versions) for g in trained),
        Caveat.IMAGE_RANGES_UNKNOWN: any(image.start is None for image in record.images),
    }
    return [caveat for caveat in Caveat if holds[caveat]]


def unwanted_purpose(purpose: str | None, wanted: Wanted) -> LeftOut | None:
    if purpose == REPLACED_RETRY:
        return None if Include.RETRIES in wanted.include else LeftOut.REPLACED_RETRY
    return None if purpose is None or Include.SIDE_CALLS in wanted.include else LeftOut.SIDE_CALL


def is_other_model(model: str | None, wanted: Wanted) -> bool:
    return wanted.model is not None and not is_of_model(model, wanted.model)


def _is_wanted(source: TrajectoryData, exchange_id: str, wanted: Wanted) -> bool:
    """A side call can also be one turn of an ordinary record, as a request for a summary is."""
    if wanted.takes is Takes.ALL:
        return True
    return unwanted_purpose(source.exchanges[exchange_id].purpose, wanted) is None


def _why_not(record: Record, source: TrajectoryData, wanted: Wanted) -> LeftOut | None:
    if is_other_model(record.model, wanted):
        return LeftOut.OTHER_MODEL
    if wanted.max_tokens is not None and len(record.token_ids) > wanted.max_tokens:
        return LeftOut.TOO_LONG
    if wanted.takes is Takes.ALL:
        return None
    if reason := unwanted_purpose(record.purpose, wanted):
        return reason
    mask = imitation_mask(record) == 1
    if not mask.any():
        return LeftOut.NO_LOSS
    if reason := _why_not_with_media(record, source, wanted):
        return reason
    if wanted.takes is Takes.ON_POLICY and (reason := _why_not_on_policy(record, mask)):
        return reason
    caveats = caveats_of(record, wanted.takes) if wanted.exclude else ()
    return next((LeftOut(caveat) for caveat in caveats if caveat in wanted.exclude), None)


def _why_not_on_policy(record: Record, mask: NDArray[np.bool_]) -> LeftOut | None:
    if record.edited:
        return LeftOut.EDITED
    is_exact = (record.flags & TokenFlag.EXACT.value).all()
    if not is_exact or not (record.flags[mask] & TokenFlag.SAMPLED.value).all():
        return LeftOut.INEXACT
    return None if np.isfinite(record.logprobs[mask]).all() else LeftOut.LOGPROBS_MISSING


def _why_not_with_media(record: Record, source: TrajectoryData, wanted: Wanted) -> LeftOut | None:
    """The ids hold only placeholders, so without the very bytes a trainer sees another prompt."""
    if not (media := (last := source.last_sample(record)).media):
        return None
    if other := next((m.kind for m in media if m.kind is not MediaKind.IMAGE), None):
        return LeftOut(other.value)
    if not last.has_chat_form:
        return LeftOut.NO_CHAT_FORM
    if any(medium.url and not is_data_url(medium.url) for medium in media):
        return LeftOut.IMAGE_BY_ADDRESS
    if any(medium.settings.get(name) for medium in media for name in _IMAGE_IDS):
        return LeftOut.IMAGE_BY_ID
    if Include.IMAGES not in wanted.include:
        return LeftOut.IMAGES
    if not all(image.sha256 for image in record.images):
        return LeftOut.IMAGE_UNREADABLE
    if not (record.content_attribution_complete or _may_hold(record, source, media)):
        return LeftOut.IMAGES_UNPROVED
    return None if wanted.carrier and wanted.carrier.carries(record) else LeftOut.IMAGES_UNSUPPORTED


def _may_hold(record: Record, source: TrajectoryData, media: list[Medium]) -> bool:
    """Without a proof of the images' ranges: whether nothing speaks against their being there."""
    ids = record.token_ids
    repeated = ids[1:][ids[1:] == ids[:-1]]
    if record.attribution_failure == AttributionFailure.IMAGES_UNPROVED or not len(repeated):
        return False
    # Each image is at least one run of its placeholder, and no other token repeats as much.
    is_placeholder = ids == np.bincount(repeated).argmax()
    if np.count_nonzero(is_placeholder[1:] & ~is_placeholder[:-1]) < len(media):
        return False
    # A record that was built before they had images may join turns that saw different ones.
    seen = (Sample.of(source.exchanges[g.exchange_id], g.index).media for g in record.generations)
    return all(own == media[: len(own)] for own in seen)


_EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class Baseline:
    mean: float
    deviation: float

    @classmethod
    def of(cls, rewards: Sequence[float]) -> "Baseline | None":
        """Take one reward for each rewarded trajectory, however many records it has.

        Rewards so far apart that no float holds their deviation or an advantage have no baseline.
        """
        if not rewards:
            return None
        # These are exact, so neither the rewards' order nor rounding gives equals an advantage.
        try:
            deviation = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
        except OverflowError:
            return None
        baseline = cls(statistics.mean(rewards), deviation)
        return baseline if all(math.isfinite(baseline.advantage(r)) for r in rewards) else None

    def advantage(self, reward: float, *, scaled: bool = False) -> float:
        return (reward - self.mean) / (self.deviation + _EPSILON if scaled else 1)
