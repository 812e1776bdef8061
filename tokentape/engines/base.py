"""The engine adapter. This base is the one for any upstream that is neither vLLM nor SGLang."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokentape.engines.preprocessing import Preprocessing
from tokentape.model import jsonio
from tokentape.model.exchange import Experts, Generation, Protocol, TokenIds
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.model.messages import PROMPT_FIELDS

REFUSED = (400, 422)
"""Engines word a refusal of our additions in many ways, so any refusal of the body counts."""

Fetch = Callable[[str], Awaitable[JsonObject]]
"""GETs a path of the engine, and gives an empty object if it has nothing there."""


@dataclass(frozen=True, slots=True)
class Extras:
    """Evidence that is captured only on request. 0 is off."""

    top_logprobs: int = 0
    experts_per_token: int = 0


NO_EXTRAS = Extras()


class OwnFields(NamedTuple):
    """What an engine says of one choice in fields that only it has. Nothing is checked yet."""

    prompt_ids: Any = None
    output_ids: Sequence[Any] = ()
    """Each place that may hold them."""
    stop: Any = None
    weight_versions: Any = None
    top_logprobs: Any = None
    """For each position, lists of a logprob and its id."""
    routed_experts: Callable[[int, int], Experts] | None = None
    """Decodes them, given how many positions there are and how many experts each has."""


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


class Engine:
    name = "generic"
    gives_evidence = False
    tokenize_path = "/tokenize"
    ends_on_eos = False
    """Whether a natural finish that names no stop proves that the last id is the EOS."""
    echoes_with_ids = True
    """Whether Completions still echoes the prompt when it is asked for ids."""
    preprocessing = Preprocessing()
    ids_advice = logprobs_advice = (
        "Only vLLM and SGLang are asked for ids. For one behind a router, pass --engine."
    )
    """What `doctor` says if they are missing."""

    def request_evidence(
        self, protocol: Protocol, request: JsonObject, extras: Extras = NO_EXTRAS
    ) -> EvidenceRequest:
        return EvidenceRequest()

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

    def names_weight_version(self, generation: Generation) -> bool:
        """vLLM and SGLang both say "default" until a version is set, also through a gateway."""
        return any(span.get("version") != "default" for span in generation.weight_versions or ())

    def refusal_in(self, first_line: bytes) -> tuple[int, bytes] | None:
        """Return the status and body of a refusal that comes as a stream's first event.

        vLLM checks sampling settings only once its stream has begun. Any engine is read this way.
        """
        if b'"error"' not in first_line[:32]:
            return None
        body = first_line.removeprefix(b"data:")
        event = jsonio.load_object(body) or {}
        status = (as_object(event.get("error")) or event).get("code")
        return (status, body) if status in REFUSED else None

    def lacks_room(self, refusal: str) -> bool:
        """Whether a call was refused because its output limit reaches past the context's end."""
        return False

    def tokenize_request(self, chat_request: JsonObject) -> JsonObject:
        """Return the body with which `tokenize_path` gives the prompt that Chat would get."""
        names = ("model", "messages", *PROMPT_FIELDS)
        return {name: chat_request[name] for name in names if name in chat_request}

    def prompt_fields(self, request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
        """Return what makes `ids` the prompt of this Chat request, or None if nothing does."""
        return None

    async def base_models(self, cards: list[JsonObject], fetch: Fetch) -> dict[str, str]:
        """Map each served model name to the path or hub id of its tokenizer."""
        return {}
