"""The engine adapter. This base is the one for any upstream that is neither vLLM nor SGLang."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from tokentape.engines.preprocessing import Preprocessing
from tokentape.engines.token_calls import EVIDENCE, TokenCall, unpack
from tokentape.model import jsonio
from tokentape.model.exchange import Experts, Generation, Protocol, TokenIds
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import PROMPT_FIELDS
from tokentape.protocols.choices import error_code
from tokentape.protocols.replies import PROMPT_LENGTH

REFUSED = (400, 422)
"""Engines word a refusal of our additions in many ways, so any refusal of the body counts."""

KEY_REFUSED = (401, 403)
NATIVE_ADVICE = (
    "With --native, stock engines give no token ids on Messages, and rarely on Responses. Serve "
    "without --native, so that these calls reach the engine as Chat."
)

_QUICK_SECONDS = 3

Fetch = Callable[[str], Awaitable[JsonObject]]
"""GETs a path of the engine, and gives an empty object if it has nothing there."""


@dataclass(frozen=True, slots=True)
class Extras:
    """Evidence that is captured only on request. 0 is off."""

    top_logprobs: int = 0
    experts_per_token: int = 0
    sampling_masks: bool = False
    expert_layers: int = 0
    """For an engine whose routed experts come without a shape, once it has shown this."""


NO_EXTRAS = Extras()


async def fetch_if_quick(fetch: Fetch, path: str) -> JsonObject | None:
    """For what is good to know, but worth no call's wait and no failure."""
    with suppress(Exception):
        async with asyncio.timeout(_QUICK_SECONDS):
            return await fetch(path)
    return None


def version_name(version: object) -> str | None:
    """vLLM and SGLang both say "default" until a version is set, also through a gateway."""
    return None if version in (None, "", "default") else str(version)


def version_names(spans: list[JsonObject] | None) -> list[str | None]:
    """Return the weight versions that sampled a generation, with None for one that has no name."""
    return [version_name(span.get("version")) for span in spans or [{}]]


class OwnFields(NamedTuple):
    """What an engine says of one choice in fields that only it has. Nothing is checked yet."""

    prompt_ids: Any = None
    output_ids: Sequence[Any] = ()
    """Each place that may hold them."""
    stop: Any = None
    weight_versions: Any = None
    top_logprobs: Any = None
    """For each position, lists of a logprob and its id."""
    routed_experts: Callable[[Extras], Experts] | None = None
    """Decodes them."""
    first_routed: int = 0
    """The position at which they begin."""
    logprobs: Any = None
    pieces: Any = None
    sampling_mask: Any = None
    are_experts_shared: bool = False
    """Whether they stand beside the choices, and not in this one."""


class EvidenceRequest:
    """The switches added to one request, and the way to remove their traces from its reply."""

    def __init__(self) -> None:
        self.switches: JsonObject = {}

    def hide(self, body: JsonObject) -> bool:
        """Make a response or chunk what it would have been without the switches, in place.

        Return False for a chunk that would not have been sent at all.
        """
        return True

    def _turn_on(self, request: JsonObject, name: str) -> None:
        # Any other value is the caller's own: either it is on, or the engine is to refuse it.
        if request.get(name) is None or request[name] is False:
            self.switches[name] = True

    def _ask_for_logprobs(self, protocol: Protocol, request: JsonObject) -> None:
        if protocol is Protocol.CHAT:
            self._turn_on(request, "logprobs")
        elif request.get("logprobs") is None:
            self.switches["logprobs"] = 0

    def _ask_for_top(self, protocol: Protocol, count: int) -> None:
        self.switches["top_logprobs" if protocol is Protocol.CHAT else "logprobs"] = count

    def _ask_for_usage(self, request: JsonObject) -> None:
        """Usage is the independent count that shows whether a stream lost ids."""
        options = request.get("stream_options")
        is_valid = request.get("stream") is True and isinstance(options, dict | None)
        if is_valid and not as_object(options).get("include_usage"):
            self.switches["stream_options"] = as_object(options) | {"include_usage": True}


class RouteRequest(EvidenceRequest):
    """The token route's one switch, whatever the engine. Each choice's answer is in one field."""

    def __init__(self, request: JsonObject, extras: Extras) -> None:
        super().__init__()
        self.switches[EVIDENCE] = asdict(extras)
        self._ask_for_usage(request)

    @staticmethod
    def own_fields(choice: JsonObject) -> OwnFields:
        given = as_object(choice.get(EVIDENCE))
        experts = given.get("routed_experts")
        return OwnFields(
            unpack(given["prompt_ids"]) if "prompt_ids" in given else None,
            [given.get("ids"), given.get("scored_ids")],
            None,
            given.get("weight_versions"),
            given.get("top_logprobs"),
            (lambda *_: unpack(experts)) if experts else None,
            given.get("first_routed", 0),
            given.get("logprobs"),
            given.get("pieces"),
            given.get("sampling_mask"),
        )

    def hide(self, body: JsonObject) -> bool:
        choices = objects(body.get("choices"))
        for choice in choices:
            choice.pop(EVIDENCE, None)
        body.pop(PROMPT_LENGTH, None)
        return bool(choices) or not (body.get("usage") and "stream_options" in self.switches)


class Description(NamedTuple):
    """What an engine says of itself, beyond its list of models."""

    base_models: dict[str, str]
    """For each served name, the path or hub id of its tokenizer. `*` stands for any name."""
    uses_model_defaults: bool = True
    """Whether Chat fills in sampling settings from the model's generation config."""
    dropped: tuple[str, ...] = ()
    """The request fields that a router before it keeps from its token route."""
    version: str | None = None
    missing_ids: str | None = None
    """Which calls are sure to get no ids, and the way out. It follows the upstream's name."""

    def base_model(self, model: object) -> str | None:
        return self.base_models.get(str(model)) or self.base_models.get("*")


def context_lengths(cards: list[JsonObject]) -> dict[str, object]:
    """Return what a list of models states for each of them, unchecked."""
    return {str(card.get("id")): card.get("max_model_len") for card in cards}


class Engine:
    name = title = "generic"
    gives_evidence = False
    has_completions = True
    tokenize_path = "/tokenize"
    health_path = "/health"
    """It must not run the model, whose memory may be released for an update."""
    withholds_versions = False
    """Whether it always has a weight version, and names it only in some replies."""
    ends_on_eos = False
    """Whether a natural finish that names no stop proves that the last id is the EOS."""
    echoes_with_ids = True
    """Whether Completions still echoes the prompt when it is asked for ids."""
    preprocessing = Preprocessing()
    ids_advice = logprobs_advice = (
        "Only vLLM and SGLang are asked for ids. For one behind a router, pass --token-route."
    )
    """What `doctor` says if they are missing."""
    token_call: type[TokenCall] | None = None
    processes_raw_logprobs = False
    """Whether even its raw logprobs are from after grammars, penalties and biases."""
    truncates_processed_logprobs = True
    """Whether its processed ones are normalized over what `top_p` and `top_k` have left."""
    shapes_experts = True
    """Whether its routed experts say how many layers they have."""

    def __init__(self, *, by_tokens: bool = False) -> None:
        self.by_tokens = by_tokens
        """Whether Chat requests reach it over the token route."""

    def advice_on_ids(self, protocol: Protocol) -> str:
        """What the log and `doctor` say if a call in this protocol got none."""
        if protocol is Protocol.CHAT and self.by_tokens:
            return (
                "Check the call's settings, and read the engine's log. With images, an older "
                "SGLang or sglang-router does not say which ids the model read."
            )
        if protocol is Protocol.CHAT or not self.gives_evidence:
            return self.ids_advice
        if protocol is not Protocol.COMPLETIONS:
            return NATIVE_ADVICE
        return "Use a chat protocol with --token-route, or a newer release of the engine."

    def request_evidence(
        self, protocol: Protocol, request: JsonObject, extras: Extras = NO_EXTRAS
    ) -> EvidenceRequest:
        if self.by_tokens and protocol is Protocol.CHAT:
            return RouteRequest(request, extras)
        return self._own_switches(protocol, request, extras)

    def _own_switches(
        self, protocol: Protocol, request: JsonObject, extras: Extras
    ) -> EvidenceRequest:
        return EvidenceRequest()

    @staticmethod
    async def is_behind(fetch: Fetch) -> bool:
        """Whether this engine answers behind a router that does not name it."""
        return False

    @staticmethod
    def wrote(response: JsonObject) -> bool:
        """Whether a response names this engine."""
        return False

    @staticmethod
    def own_fields(response: JsonObject, choice: JsonObject, index: int) -> OwnFields:
        return OwnFields()

    @staticmethod
    def listed_name(model: object) -> object:
        """Return the name under which `/v1/models` lists a model that a request names."""
        return model

    def weights_fields(self, protocol: Protocol, request: JsonObject) -> JsonObject:
        """Return what makes the engine sample the model that a request names by its listed name."""
        return {}

    def judge_end(
        self, generation: Generation, request: JsonObject, response: JsonObject, choice: JsonObject
    ) -> None:
        """Correct a Chat reply's finish reason and stop, where the engine's word is not enough."""

    def constrains_every_call(self) -> bool:
        """Whether its tool parser is known to apply a grammar even to tools that are not strict."""
        return False

    def refusal_in(self, first_line: bytes) -> tuple[int, bytes] | None:
        """Return the status and body of a refusal that comes as a stream's first event.

        vLLM checks sampling settings only once its stream has begun. Any engine is read this way.
        """
        if b'"error"' not in first_line[:32]:
            return None
        body = first_line.removeprefix(b"data:")
        status = error_code(jsonio.load_object(body) or {})
        return (status, body) if status in REFUSED else None

    def lacks_room(self, refusal: str) -> bool:
        """Whether a call was refused because its output limit reaches past the context's end."""
        return False

    def tokenize_request(self, chat_request: JsonObject) -> JsonObject:
        """Return the body with which `tokenize_path` gives the prompt that Chat would get."""
        names = ("model", "messages", *PROMPT_FIELDS)
        body = {name: chat_request[name] for name in names if name in chat_request}
        return body | ({EVIDENCE: {}} if self.by_tokens else {})

    def prompt_fields(self, request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
        """Return what makes `ids` the prompt of this Chat request, or None if nothing does."""
        return None

    async def describe(self, cards: list[JsonObject], fetch: Fetch) -> Description:
        return Description({})
