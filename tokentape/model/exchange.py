"""An exchange, and the generations in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentape.model import clock
from tokentape.model.fields import Fields
from tokentape.model.jsonio import Document, JsonObject, as_object

TokenIds = NDArray[np.int32]
Logprobs = NDArray[np.float64]
Experts = NDArray[np.int16]

ARRAY_TYPES = {
    "prompt_token_ids": "<i4",
    "token_ids": "<i4",
    "logprobs": "<f8",
    "prompt_logprobs": "<f8",
    "top_token_ids": "<i4",
    "top_logprobs": "<f8",
    "routed_experts": "<i2",
    "sampling_mask_ids": "<i4",
}
"""The fields of a generation that are arrays."""

EXCHANGE_FIELDS = Fields(
    "id trajectory_id protocol model status http_status started_at ended_at first_byte_at streamed "
    "response_id error grouped_by grouping_tie parent_id thread purpose translated overrides "
    "sampling engine base_model logprobs_mode notes generations"
)
"""All but the bodies."""
GENERATION_FIELDS = Fields(
    "index prompt_token_ids token_ids logprobs prompt_logprobs finish_reason stop_reason "
    "stop_tokens evidence_problem message prompt_index weight_versions pieces top_token_ids "
    "top_logprobs routed_experts sampling_mask_ids"
)

_LOGPROB_CLAMP = -9999.0
"""What vLLM writes for a logprob that is missing or minus infinity."""

PRESERVE_NOTE = "preserve_history"
"""The topic under which an exchange's notes say which ids the engine was sent."""

IMAGES_NOTE = "token_route_images"
"""The topic under which they say which prompt ids the engine added to those that it was sent."""

RESUME_NOTE = "resume_aborted"
"""The topic under which they say where an aborted reply went on, or why it did not."""

IMPORT_NOTE = "imported"
"""The topic under which they say that the call was made up from a file, and of which format."""
SOURCE_NOTE = "imported_from"
"""The topic under which they name the file and its line."""

GRAMMAR = "grammar"
"""The sampling setting that lists what constrained a reply."""

NATURAL_FINISHES = ("stop", "tool_calls", "function_call")
"""The finish reasons of a reply that was not cut short."""


def are_known(logprobs: Logprobs) -> NDArray[np.bool_]:
    return np.isfinite(logprobs) & (logprobs > _LOGPROB_CLAMP)


class Protocol(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    MESSAGES = "messages"
    RESPONSES = "responses"


class Status(StrEnum):
    COMPLETE = "complete"
    ERROR = "error"
    ABORTED = "aborted"
    DISCONNECTED = "disconnected"


class GroupedBy(StrEnum):
    """The rule that put an exchange into its trajectory."""

    KEY = "key"
    URL = "url"
    HEADER = "header"
    CLIENT = "client"
    PREVIOUS_RESPONSE = "previous_response_id"
    REPLY = "reply"
    NEW = "new"

    @property
    def is_inferred(self) -> bool:
        """Whether the call named nothing, so that its messages decide."""
        return self in (GroupedBy.REPLY, GroupedBy.NEW)


class EvidenceProblem(StrEnum):
    TOKEN_IDS_MISSING = "token_ids_missing"
    PROMPT_IDS_MISSING = "prompt_ids_missing"
    IDS_MALFORMED = "ids_malformed"
    IDS_CONFLICT = "ids_conflict"
    TOKEN_COUNT_MISMATCH = "token_count_mismatch"
    PROMPT_COUNT_MISMATCH = "prompt_count_mismatch"
    CHOICES_MALFORMED = "choices_malformed"
    NOT_A_SAMPLE = "not_a_sample"
    ECHO_AMBIGUOUS = "echo_ambiguous"
    HIDDEN_INPUT = "hidden_input"
    LOGPROBS_MISSING = "logprobs_missing"
    LOGPROB_COUNT_MISMATCH = "logprob_count_mismatch"
    LOGPROBS_NOT_FINITE = "logprobs_not_finite"

    @property
    def spares_ids(self) -> bool:
        """Whether the ids are exact all the same, and so still good for SFT."""
        return self.startswith("logprob")


NO_IDS = (EvidenceProblem.TOKEN_IDS_MISSING, EvidenceProblem.PROMPT_IDS_MISSING)
"""Only such ids are rendered. Those that are malformed or in conflict are not guessed."""


def effect_of(problem: EvidenceProblem) -> str:
    """Return what a problem means for training, as the words that follow "such calls"."""
    return "are fit for SFT only" if problem.spares_ids else "cannot be trained on"


@dataclass(slots=True, eq=False)
class Generation:
    """One output of the model, as the engine reported it. None means that it reported nothing."""

    index: int = 0
    prompt_token_ids: TokenIds | None = None
    token_ids: TokenIds | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    """The stop token or stop string that matched."""
    stop_tokens: int = 0
    """How many of the last ids the engine's report proves to be the stop."""
    evidence_problem: EvidenceProblem | None = None
    message: JsonObject = field(default_factory=dict)
    """The reply as a Chat message."""
    prompt_index: int = 0
    weight_versions: list[JsonObject] | None = None
    pieces: list[str] | None = None
    """Where there are logprobs but no ids: the bytes of each scored token, one to a character."""
    top_token_ids: TokenIds | None = None
    """The likeliest tokens at each sampled position, a row each. -1 pads a row."""
    top_logprobs: Logprobs | None = None
    routed_experts: Experts | None = None
    """By position, layer and rank, up to the last token but one. On the token route they begin
    where those of an earlier generation end."""
    sampling_mask_ids: TokenIds | None = None
    """For each sampled token, the ids that it was drawn from and then -1."""

    @property
    def has_exact_ids(self) -> bool:
        return (
            self.prompt_token_ids is not None
            and self.token_ids is not None
            and (self.evidence_problem is None or self.evidence_problem.spares_ids)
        )

    @property
    def is_cut_short(self) -> bool:
        """Whether something other than the model ended the turn."""
        return self.finish_reason not in (*NATURAL_FINISHES, None)

    def to_json(self) -> JsonObject:
        return GENERATION_FIELDS.dump(self)


@dataclass(slots=True, eq=False)
class Exchange:
    """One HTTP request and its response, rebuilt whole if it was streamed."""

    id: str
    trajectory_id: str
    protocol: Protocol
    model: str | None
    status: Status
    http_status: int | None
    started_at: int
    ended_at: int
    request_body: Document
    response_body: Document
    generations: list[Generation] = field(default_factory=list)
    first_byte_at: int | None = None
    streamed: bool = False
    response_id: str | None = None
    error: str | None = None
    grouped_by: GroupedBy = GroupedBy.NEW
    grouping_tie: bool = False
    parent_id: str | None = None
    """The exchange whose reply this request holds, where that is known."""
    thread: str | None = None
    """The client's own name for a sub-agent's conversation."""
    purpose: str | None = None
    """What a side call was for. None is the agent's ordinary work."""
    chat_body: Document | None = None
    """The request as Chat, if it came in another chat protocol."""
    translated: bool = False
    """Whether `chat_body` went upstream in place of the agent's own request."""
    overrides: JsonObject = field(default_factory=dict)
    """The fields that the proxy set in the request that it sent upstream."""
    sampling: JsonObject = field(default_factory=dict)
    engine: str | None = None
    base_model: str | None = None
    """The path or hub id from which the engine says it loaded its tokenizer."""
    logprobs_mode: str = "unknown"
    notes: JsonObject = field(default_factory=dict)
    """Whatever else the proxy did to this call, by topic."""
    reward: float | None = None
    """Of this turn alone. Like `metadata`, it is set later, and stored beside the exchange."""
    metadata: JsonObject = field(default_factory=dict)

    @property
    def request(self) -> Any:
        return self.request_body.value

    @property
    def response(self) -> Any:
        return self.response_body.value

    @property
    def chat_request(self) -> JsonObject:
        """The request in the one shape that code below the protocols reads."""
        return as_object((self.chat_body or self.request_body).value)

    @property
    def evidence_problem(self) -> EvidenceProblem | None:
        return next((g.evidence_problem for g in self.generations if g.evidence_problem), None)

    def to_json(self) -> JsonObject:
        first_byte = self.first_byte_at
        return EXCHANGE_FIELDS.dump(self) | {
            "started_at": clock.to_iso(self.started_at),
            "first_byte_at": None if first_byte is None else clock.to_iso(first_byte),
            "ended_at": clock.to_iso(self.ended_at),
            "reward": self.reward,
            "metadata": self.metadata,
            "request": self.request,
            "response": self.response,
            "chat_request": self.chat_body and self.chat_body.value,
            "generations": [generation.to_json() for generation in self.generations],
        }


def ends_cut_short(exchanges: Sequence[Exchange]) -> bool:
    """Whether a rollout's last call, side calls apart, failed or was not ended by the model."""
    if (last := next((e for e in reversed(exchanges) if e.purpose is None), None)) is None:
        return False
    return last.status is not Status.COMPLETE or any(g.is_cut_short for g in last.generations)
