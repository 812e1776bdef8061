"""Sending an engine token ids and reading the ids that it samples. Adapters subclass this."""

import base64
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentape.model import jsonio
from tokentape.model.exchange import Experts, TokenIds
from tokentape.model.jsonio import JsonObject
from tokentape.protocols.choices import choice_count, error_message, output_limit_of

EVIDENCE = "token_route"
"""The switch of a Chat request on the token route, and the field of each choice that answers it."""
ABORT = "abort"
"""The finish reason of a reply that the engine was told to drop."""

# What they do at a position follows from the tokens before it, whoever wrote those.
_STATELESS = (
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "ignore_eos"),
    *("skip_special_tokens", "no_stop_trim", "include_stop_str_in_output", "stream_interval"),
)
_CARRIED_OVER = ("n", "stop", "seed", "min_tokens")
"""`token_route/joining.py` takes these across a seam."""


class GaveUp(StrEnum):
    """Why `--resume-aborted` has left a reply aborted."""

    STATEFUL_SETTING = "stateful_setting"
    NO_UPDATE = "no_update"
    ENGINE_AWAY = "engine_away"
    FAILED = "failed"


class UnservableError(ValueError):
    """The token route cannot honour a request. The message names what stands in the way."""


class Grammar(NamedTuple):
    kind: str
    """`json_schema`, `regex`, `ebnf`, or `structural_tag` in xgrammar's form."""
    text: str


@dataclass(frozen=True, slots=True)
class Order:
    """What an engine is to sample. `request` is the Chat request, for its sampling settings."""

    request: JsonObject
    prompt: TokenIds
    room: int | None = None
    """How many tokens the context has left."""
    defaults: JsonObject = field(default_factory=dict)
    """The model's own generation settings, which not every route applies."""
    end_ids: tuple[int, ...] = ()
    """The tokens that end a turn."""
    eos_ids: tuple[int, ...] = ()
    """Those at which an engine stops unasked."""
    grammar: Grammar | None = None
    top_logprobs: int = 0
    experts_from: int | None = None
    """The first position whose routed experts are wanted, if any are."""
    sampling_masks: bool = False
    pieces: Mapping[int, bytes] = field(default_factory=dict)
    """Each token's bytes, for an engine that does not look for stop strings."""
    images: tuple[str, ...] = ()
    """Their URLs. The prompt has one placeholder for each, and `room` does not count the rest."""

    @property
    def stream(self) -> bool:
        return bool(self.request.get("stream"))

    @property
    def max_tokens(self) -> Any:
        return output_limit_of(self.request)

    @property
    def stop_token_ids(self) -> list[Any]:
        own = () if self.request.get("ignore_eos") else self.end_ids
        return [*(self.request.get("stop_token_ids") or ()), *set(own).difference(self.eos_ids)]


@dataclass(slots=True)
class Output:
    """What an engine has said of one choice so far. Nothing is checked yet."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    scored_ids: list[Any] = field(default_factory=list)
    """The ids again, where the logprobs name them."""
    top_logprobs: list[Any] = field(default_factory=list)
    """For each position, lists of a logprob and its id, the likeliest first."""
    sampling_mask: list[Any] = field(default_factory=list)
    text: str = ""
    """The beginning of the reply, as the engine's own tokenizer spells it."""
    finish_reason: str | None = None
    stop: Any = None
    weight_versions: Any = None
    routed_experts: str | Experts | None = None
    """As the engine encodes them, or decoded where they are joined from several calls."""
    seams: list[int] = field(default_factory=list)
    """After how many ids it went on from an abort."""
    gave_up: tuple[GaveUp, str] | None = None


class Score(NamedTuple):
    """The raw logprob of a token that the engine was given, and those of the likeliest there."""

    logprob: float
    top: list[float]


class TokenCall:
    """One request for an order, and the reader of its response. No I/O."""

    reasoning_field = "reasoning_content"
    stop_field = "stop_reason"
    """As the engine's own Chat route names them."""
    unsupported: tuple[str, ...] = ()
    """The fields of its Chat route that this one cannot honour."""
    defers_grammar = False
    """If a structural tag does not bind the first token, whether that is because the engine waits
    for the reasoning to end. Otherwise a router has dropped it."""
    draw_fields: tuple[str, ...] = ()
    """The request's fields that it passes on, and that bear on what is sampled."""
    stops_under_ignore_eos = True
    """Whether a request's own `stop_token_ids` hold under `ignore_eos`."""
    penalizes_prompt = False
    """Whether `repetition_penalty` counts the prompt's tokens like the reply's."""
    processor_fields: tuple[str, ...] | None = None
    """The request's settings for images that it passes on. None if it takes no images."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.path = ""
        self.body: JsonObject = {}
        self.limit = 0
        """The most tokens that the body allows a choice."""
        self.applied: JsonObject = {}
        """The model's default settings that the body spells out."""
        self.outputs = [Output() for _ in range(choice_count(order.request))]
        self.prompt_ids = None if order.images else order.prompt
        """Those that the engine says it read, where it does. Only it knows those of images."""
        self.prompt_length = len(order.prompt)
        self.usage: JsonObject = {}
        self.error: JsonObject | None = None

    @property
    def ending_ids(self) -> set[int]:
        """Every token that ends a reply, asked for or not."""
        order = self.order
        if order.request.get("ignore_eos"):
            return set(order.stop_token_ids if self.stops_under_ignore_eos else ())
        return {*order.stop_token_ids, *order.eos_ids}

    def first_stop(self, ids: list[int], start: int = 0) -> tuple[int, int | str] | None:
        """Return after how many ids a stop is complete, and which, where an engine does not say.

        The first `start` ids complete none. Of strings, the one that ends first counts, as in vLLM.
        """
        ending, pieces = self.ending_ids, self.order.pieces
        last = next((at for at in range(start, len(ids)) if ids[at] in ending), len(ids))
        if (stops := self.order.request.get("stop")) and start < last:
            spoken = [pieces[token] for token in ids[:last]]
            text, ends = b"".join(spoken), list(accumulate(map(len, spoken), initial=0))
            found = [
                (at + len(spelled), place)
                for place, spelled in enumerate(map(jsonio.text_bytes, stops))
                if (at := text.find(spelled, max(ends[start] - len(spelled) + 1, 0))) >= 0
            ]
            if found:
                end, place = min(found)
                return bisect_left(ends, end, start + 1), stops[place]
        return (last + 1, ids[last]) if last < len(ids) else None

    def read(self, data: bytes) -> None:
        """Take one event's data, or a whole response. A malformed one raises."""
        body = jsonio.loads(data)
        for part in body if isinstance(body, list) else (body,):
            if ("error" in part or part.get("object") == "error") and error_message(part):
                self.error = part
            else:
                self._read(part)
        self._require_images_read()

    @property
    def image_tokens(self) -> int:
        """How many tokens the engine has added to the prompt for its images."""
        return self.prompt_length - len(self.order.prompt)

    def unavailable(self, status: int) -> str | None:
        """Say why, if a status may mean that the engine lacks the route for images or extras."""
        return None

    def goes_on_in(self, later: "TokenCall") -> bool:
        """Whether a call that was sent this prompt and some ids more has read just that."""
        more = later.order.prompt[len(self.order.prompt) :]
        if later.prompt_ids is None:
            return self.prompt_ids is None or not later.outputs[0].ids
        if self.prompt_ids is None and not len(more):  # It was aborted before it said.
            self.prompt_ids = later.prompt_ids
            self._note_length(later.prompt_length)
        return (
            self.prompt_ids is not None
            and np.array_equal(later.prompt_ids, np.concatenate([self.prompt_ids, more]))
            and later.usage.get("prompt_tokens") in (None, 0, len(later.prompt_ids))
        )

    def stateful_settings(self) -> list[str]:
        """Return what would act otherwise if the reply's beginning were part of the prompt."""
        given = self.order.defaults | jsonio.without_nulls(self.order.request)
        if self.penalizes_prompt or given.get("repetition_penalty") == 1:
            given.pop("repetition_penalty", None)
        names = (name for name in self.draw_fields if name not in (*_STATELESS, *_CARRIED_OVER))
        return [*filter(given.get, names), *["a grammar"] * bool(self.order.grammar)]

    @staticmethod
    def says_paused(answer: bytes) -> bool:
        """Whether a body or a stream's first line refuses a call only for an update's sake."""
        return False

    def room_in(self, refusal: str) -> int | None:
        """Return how many tokens the context has left, if a refusal of our own limit says so."""
        return None

    @staticmethod
    def decode_experts(encoded: str, layers: int, per_token: int) -> Experts:
        """Raise ValueError if they have no shape of their own, and do not fit this one."""
        raise NotImplementedError

    @staticmethod
    def scoring(weights: JsonObject, ids: TokenIds, start: int, top: int) -> tuple[str, JsonObject]:
        """Return the path and body that ask for the scores of `ids[start:]` under these weights."""
        raise NotImplementedError

    @staticmethod
    def scores_in(response: Any, ids: TokenIds, start: int) -> list[Score]:
        raise NotImplementedError

    def _read(self, body: JsonObject) -> None:
        raise NotImplementedError

    def _note_length(self, length: int) -> None:
        """Take the length of a prompt with images, as the engine has read it."""
        order, self.prompt_length = self.order, length
        if order.max_tokens is None and order.room is not None:
            self.limit = min(self.limit, order.room - self.image_tokens)

    def _require_images_read(self) -> None:
        """A release that does not know the field samples all the same, without the images."""
        if self.order.images and self.image_tokens <= 0 and any(o.ids for o in self.outputs):
            raise UnservableError(
                f"The engine, or a router before it, has ignored the images on {self.path}. "
                "Use a newer release, or serve without --token-route."
            )

    def _apply_defaults(self) -> JsonObject:
        """Return the request with the defaults that the engine's Chat route would fill in."""
        request, names = self.order.request, ("temperature", "top_p", "top_k", "min_p")
        defaults = jsonio.fields_set(self.order.defaults, *names, "repetition_penalty")
        self.applied = {k: v for k, v in defaults.items() if request.get(k) is None}
        return request | self.applied


def trial_of(request: JsonObject) -> JsonObject:
    """Return the fields with which to sample one token as a test, for this request's model."""
    # A vLLM that returns sampling masks refuses a call without top_k.
    return {"max_tokens": 1} | jsonio.fields_set(request, "model", "top_k")


def pack(numbers: NDArray[Any]) -> JsonObject:
    """As a JSON list, a long prompt would take milliseconds each time it is written or read."""
    data = base64.b64encode(numbers.tobytes()).decode()
    return {"type": numbers.dtype.str, "shape": numbers.shape, "data": data}


def unpack(packed: Any) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(packed["data"]), packed["type"]).reshape(packed["shape"])
