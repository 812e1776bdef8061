"""The shapes of responses, for /openapi.json.

Routes write their JSON directly, since validating a million ids would take longer than reading
them. A test holds the real responses to these shapes.
"""

from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

from tokentape.model.exchange import EvidenceProblem, GroupedBy, Protocol, Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.record import RecordGeneration, Span
from tokentape.model.split import SplitKind

_T = TypeVar("_T")


class Problem(BaseModel):
    type: str
    message: str


class Error(BaseModel):
    error: Problem


class _Page(BaseModel, Generic[_T]):
    data: list[_T]
    next_cursor: str | None
    has_more: bool


class Trajectory(BaseModel):
    id: str
    name: str = Field(description="What its calls name: the id, unless another run used it first.")
    run: str | None
    group: str | None
    reward: float | None
    metrics: dict[str, bool | int | float]
    metadata: JsonObject
    finished: bool
    has_gap: bool = Field(description="Whether a call was answered but could not be captured.")
    grouping_tie: bool = Field(description="Whether a call fitted another trajectory as well.")
    revision: int = Field(description="Rises with every change, across the whole store.")
    created_at: datetime
    updated_at: datetime
    models: list[str]
    exchange_count: int
    record_count: int | None = Field(description="Null while the records are yet to be built.")
    token_count: int | None = Field(description="Of all its records, once they are built.")
    build_error: str | None
    set_aside: str | None = Field(description="Of the calls from before a restart: its reason.")
    truncated: bool | None = Field(description="Whether its last call failed or was cut short.")


class Labelled(Trajectory):
    created: bool = Field(description="Whether this request made it, as a mistyped id does.")


class Restart(BaseModel):
    trajectory: Trajectory
    earlier: Trajectory = Field(description="The trajectory that has the earlier calls now.")


class Group(BaseModel):
    id: str
    run: str | None
    revision: int
    finished: bool = Field(description="Whether all the members so far are.")
    size: int | None
    deadline: datetime | None
    complete: bool = Field(description="By its size or its deadline.")
    counted: list[str] = Field(description="The members that count towards its size.")
    batch: str | None
    trajectories: list[Trajectory]


class BatchGroup(BaseModel):
    id: str
    trajectory_ids: list[str]
    rewards: list[float]
    staleness: int | None


class Batch(BaseModel):
    name: str
    run: str | None
    created_at: datetime
    weight_version: str | None = Field(description="The server's, when the batch was taken.")
    max_staleness: int | None
    skipped: dict[str, int] = Field(description="Complete groups that were passed over, by why.")
    groups: list[BatchGroup]


class Generation(BaseModel):
    index: int
    prompt_token_ids: list[int] | None
    token_ids: list[int] | None
    logprobs: list[float | None] | None
    prompt_logprobs: list[float | None] | None
    finish_reason: str | None
    stop_reason: int | str | None
    stop_tokens: int = Field(description="How many of the last ids are proved to be the stop.")
    message: JsonObject = Field(description="The reply as a Chat message.")
    prompt_index: int
    pieces: list[str] | None = Field(
        description="Each scored token's bytes, where ids are missing."
    )
    top_token_ids: list[list[int]] | None
    top_logprobs: list[list[float | None]] | None
    routed_experts: list[list[list[int]]] | None
    sampling_mask_ids: list[int] | None
    weight_versions: list[JsonObject] | None
    evidence_problem: EvidenceProblem | None


class Exchange(BaseModel):
    id: str
    trajectory_id: str
    protocol: Protocol
    model: str | None
    status: Status
    http_status: int | None
    error: str | None
    streamed: bool
    response_id: str | None
    started_at: datetime
    first_byte_at: datetime | None
    ended_at: datetime
    grouped_by: GroupedBy
    grouping_tie: bool
    parent_id: str | None
    thread: str | None
    purpose: str | None
    engine: str | None
    base_model: str | None
    sampling: JsonObject
    logprobs_mode: str
    notes: JsonObject
    reward: float | None = Field(description="Of this turn alone.")
    metadata: JsonObject
    request: Any = Field(description="As the agent sent it.")
    response: Any = Field(description="As the agent saw it, rebuilt whole if it was streamed.")
    chat_request: JsonObject | None = Field(description="A Messages or Responses request as Chat.")
    translated: bool = Field(description="Whether `chat_request` is what went upstream.")
    overrides: JsonObject = Field(description="The fields that the proxy set on the way up.")
    generations: list[Generation]


class TurnLabels(BaseModel):
    id: str
    trajectory_id: str
    reward: float | None
    metadata: JsonObject


class ExchangeDetail(Exchange):
    upstream_request: Any = Field(description="The request as the engine got it.")


class SplitReason(BaseModel):
    kind: SplitKind
    token: int
    record_id: str
    advice: str


class RecordImage(BaseModel):
    sha256: str | None
    media_type: str | None
    start: int | None = Field(description="Null unless its range is proved.")
    end: int | None
    message_index: int | None
    url: str | None = Field(description="The address by which it was sent.")
    settings: JsonObject
    processor_kwargs: JsonObject
    background: list[int] | None
    image: str | None = Field(None, description="A data URL, with `include=images`.")


class Record(BaseModel):
    id: str
    revision: int
    trajectory_id: str
    record_count: int
    run: str | None
    group: str | None
    model: str | None
    purpose: str | None
    reward: float | None
    trajectory_metrics: dict[str, bool | int | float]
    trajectory_metadata: JsonObject
    token_ids: list[int]
    logprobs: list[float | None] = Field(description="Entry i scores token i. Null is unknown.")
    flags: list[int] = Field(description="The bits of `TokenFlag`.")
    loss_mask: list[int]
    generations: list[RecordGeneration]
    content_attribution_complete: bool
    attribution_failure: str | None
    spans: list[Span]
    images: list[RecordImage]
    edited: bool
    top_token_ids: list[list[int]] | None
    top_logprobs: list[list[float | None]] | None
    routed_experts: list[list[list[int]]] | None
    sampling_mask: list[list[int]] | None
    split_reason: SplitReason | None


class History(BaseModel):
    """Completions has `prompt` and `completion`, and all other protocols `messages` and `tools`."""

    id: str
    trajectory_id: str
    model: str | None
    protocol: Protocol
    purpose: str | None
    exchange_ids: list[str]
    split_reason: SplitReason | None
    messages: list[JsonObject] | None = None
    tools: Any = None
    prompt: Any = None
    completion: str | None = None


class Stats(BaseModel):
    trajectories: int
    trajectories_pending: int
    trajectories_unindexed: int
    trajectories_failed: int
    trajectories_with_gap: int
    trajectories_single_call: int
    trajectories_rewarded_without_calls: int
    grouping_advice: str | None
    exchanges: int
    exchanges_by_status: dict[str, int]
    evidence_problems: dict[str, int]
    records: int
    records_per_trajectory: float | None
    tokens: int
    loss_tokens: int
    splits: dict[str, int]
    split_tokens: dict[str, int]
    attribution_failures: dict[str, int]


class TrajectoryPage(_Page[Trajectory]):
    pending: int = Field(description="How many the filters or the order cannot judge yet.")


class GroupPage(_Page[Group]):
    pass


class BatchPage(_Page[Batch]):
    pass


class ExchangePage(_Page[Exchange]):
    pass


class RecordPage(_Page[Record]):
    pass


class HistoryPage(_Page[History]):
    pass


class Imported(BaseModel):
    trajectories: int = 0
    exchanges: int = 0
    already_stored: int = 0
    differing: dict[str, str] = Field(
        default={}, description="The lines that differ from a stored trajectory, with its id."
    )
    unread: dict[str, int] = Field(
        default={}, description="What no record will hold, with the number of its lines."
    )
