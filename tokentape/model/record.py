"""A record: one tokenized history, which is what a trainer reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntFlag, StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentape.model.exchange import Experts, Logprobs, TokenIds
from tokentape.model.fields import Fields
from tokentape.model.jsonio import JsonObject
from tokentape.model.split import SplitReason
from tokentape.model.trajectory import TrajectoryInfo

Flags = NDArray[np.uint8]

SPAN_FIELDS = Fields("start end kind exchange_id message_index")
RECORD_GENERATION_FIELDS = Fields(
    "start end exchange_id index trained finish_reason evidence_problem sampling weight_versions "
    "logprobs_mode reward metadata"
)
IMAGE_FIELDS = Fields(
    "sha256 media_type start end message_index url settings processor_kwargs background"
)


REPLACED_RETRY = "replaced_retry"
"""The purpose of a record whose reply the agent never used."""


class TokenFlag(IntFlag):
    EXACT = 1
    """The engine reported this id."""
    SAMPLED = 2
    """The engine reported this id as output, under exactly the tokens before it."""
    ASSISTANT = 4
    STOP = 8
    OUTPUT = 16
    """It traces back to a captured response."""
    CONTENT = 128


class SpanKind(StrEnum):
    SYSTEM = "system"
    USER = "user"
    TOOL_RESULT = "tool_result"
    TOOL_SCHEMA = "tool_schema"
    REASONING = "reasoning"
    TEXT = "text"
    TOOL_CALL = "tool_call"
    SCAFFOLD = "scaffold"
    IMAGE = "image"


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens `start:end`, and the Chat message that they are from."""

    start: int
    end: int
    kind: SpanKind
    exchange_id: str | None = None
    message_index: int | None = None


@dataclass(frozen=True, slots=True)
class RecordGeneration:
    """Where a generation's output lies in a record, and how it was sampled."""

    start: int
    end: int
    exchange_id: str
    index: int
    trained: bool
    """False in every record but the first that holds this generation."""
    finish_reason: str | None = None
    evidence_problem: str | None = None
    sampling: JsonObject = field(default_factory=dict)
    weight_versions: list[JsonObject] | None = None
    logprobs_mode: str = "unknown"
    reward: float | None = None
    """Of its exchange, as is `metadata`."""
    metadata: JsonObject = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RecordImage:
    """An image that the model saw. The tokens `start:end` stand for it, where that is proved."""

    sha256: str | None
    """Of its bytes. None if the request did not hold them."""
    media_type: str | None
    start: int | None = None
    end: int | None = None
    message_index: int | None = None
    url: str | None = None
    """The address by which it was sent."""
    settings: JsonObject = field(default_factory=dict)
    """Those of the request and of its content part, as they were sent."""
    processor_kwargs: JsonObject = field(default_factory=dict)
    """Of those, what the engine passes to the model's processor."""
    background: list[int] | None = None
    """The colour that the engine puts behind a transparent image. None if it drops the alpha."""


@dataclass(slots=True, eq=False)
class Record:
    id: str
    model: str | None
    token_ids: TokenIds
    logprobs: Logprobs
    """`logprobs[i]` scores `token_ids[i]`. NaN is unknown."""
    flags: Flags
    generations: list[RecordGeneration]
    purpose: str | None = None
    split_reason: SplitReason | None = None
    spans: list[Span] = field(default_factory=list)
    content_attribution_complete: bool = False
    attribution_failure: str | None = None
    edited: bool = False
    """Whether a user changed the history, so that its logprobs belong to another prompt."""
    top_token_ids: TokenIds | None = None
    """A row for each SAMPLED token, in order. Only if top logprobs were captured."""
    top_logprobs: Logprobs | None = None
    routed_experts: Experts | None = None
    """By position, layer and rank, for every token but the last. Only if they were captured."""
    trajectory_id: str | None = None
    revision: int = 0
    record_count: int = 1
    run: str | None = None
    group: str | None = None
    reward: float | None = None
    metrics: JsonObject = field(default_factory=dict)
    metadata: JsonObject = field(default_factory=dict)
    sampling_mask: list[list[int]] | None = field(default=None, kw_only=True)
    """For each SAMPLED token, the ids that it was drawn from. Only if they were captured."""
    images: list[RecordImage] = field(default_factory=list, kw_only=True)

    @property
    def loss_mask(self) -> NDArray[np.uint8]:
        """1 on the sampled tokens that no earlier record of the trajectory trains."""
        mask = imitation_mask(self)
        mask[self.flags & TokenFlag.SAMPLED.value == 0] = 0
        return mask

    def to_json(self) -> JsonObject:
        return {
            "id": self.id,
            "revision": self.revision,
            "trajectory_id": self.trajectory_id,
            "record_count": self.record_count,
            "run": self.run,
            "group": self.group,
            "model": self.model,
            "purpose": self.purpose,
            "reward": self.reward,
            "trajectory_metrics": self.metrics,
            "trajectory_metadata": self.metadata,
            "token_ids": self.token_ids,
            "logprobs": self.logprobs,
            "flags": self.flags,
            "loss_mask": self.loss_mask,
            "generations": list(map(RECORD_GENERATION_FIELDS.dump, self.generations)),
            "content_attribution_complete": self.content_attribution_complete,
            "attribution_failure": self.attribution_failure,
            "spans": list(map(SPAN_FIELDS.dump, self.spans)),
            "images": list(map(IMAGE_FIELDS.dump, self.images)),
            "edited": self.edited,
            "top_token_ids": self.top_token_ids,
            "top_logprobs": self.top_logprobs,
            "routed_experts": self.routed_experts,
            "sampling_mask": self.sampling_mask,
            "split_reason": self.split_reason and self.split_reason.to_json(),
        }


def imitation_mask(record: Record) -> NDArray[np.uint8]:
    """The loss mask for SFT, which may also learn from replies whose ids were only rendered."""
    mask = np.zeros(len(record.token_ids), np.uint8)
    for generation in record.generations:
        mask[generation.start : generation.end] = generation.trained
    mask[:1] = 0  # Nothing predicts the first token.
    return mask


class RecordHead(NamedTuple):
    """What can be told of a record without its tokens."""

    id: str
    purpose: str | None
    split_reason: SplitReason | None
    generations: list[RecordGeneration]
    """Only where each lies, and whether it is trained."""
    token_count: int
    loss_token_count: int


@dataclass(frozen=True, slots=True)
class LazyRecords(Sequence[Record]):
    """A trajectory's records, each assembled when it is asked for and not kept.

    Those of a rollout that splits on every turn are quadratic together.
    """

    trajectory: TrajectoryInfo
    length: int
    assemble: Callable[[int], Record]
    head: Callable[[int], RecordHead]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, ordinal: Any) -> Any:
        return _labelled(self.assemble(range(self.length)[ordinal]), self.trajectory, self.length)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(self.length))

    def heads(self) -> Iterator[RecordHead]:
        return map(self.head, range(self.length))


def labelled(records: Sequence[Record], info: TrajectoryInfo) -> list[Record]:
    """Return all the records of a trajectory with its labels."""
    return [_labelled(record, info, len(records)) for record in records]


def _labelled(record: Record, info: TrajectoryInfo, count: int) -> Record:
    names = ("run", "group", "reward", "revision", "metrics", "metadata")
    labels = {name: getattr(info, name) for name in names}
    return replace(record, trajectory_id=info.id, record_count=count, **labels)
