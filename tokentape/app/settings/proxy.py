"""How calls are relayed."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from tokentape.app.settings.store import Settings
from tokentape.engines.registry import ENGINES
from tokentape.model import jsonio
from tokentape.model.controls import Pins
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import check_name, upstream_name


def _as_list(value: Any) -> Any:
    return value.split() if isinstance(value, str) else value


def _check_upstreams(urls: list[str]) -> list[str]:
    for url in urls:
        upstream_name(url)
    return urls


def _check_pins(pairs: list[str]) -> list[str]:
    parse_pins(pairs)
    return pairs


def parse_pins(pairs: list[str]) -> JsonObject:
    values: JsonObject = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        try:
            values[name] = text if name == "model" else jsonio.loads(text)
        except ValueError:
            raise ValueError(f"expected NAME=NUMBER or model=NAME, got {pair!r}") from None
    try:
        return Pins(**values).model_dump(exclude_none=True)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"]
        if problem["type"] == "extra_forbidden":
            cause = f"only these can be pinned: {', '.join(Pins.model_fields)}"
        raise ValueError(f"{problem['loc'][0]}: {cause}") from None


class UpstreamSettings(Settings):
    upstream: Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_check_upstreams)] = (
        Field(
            description="An engine's address, with or without /v1. May be repeated.",
            min_length=1,
            repr=False,
        )
    )
    engine: Literal["auto", *ENGINES] = Field(  # type: ignore[valid-type]
        default="auto", description="What the upstreams are. By default they are asked."
    )


class ProxySettings(UpstreamSettings):
    native: bool = Field(
        default=False, description="Relay Messages and Responses untouched, not as Chat."
    )
    preserve_history: bool = Field(
        default=False,
        description="Send the engine the ids that it sampled in earlier turns, so that a "
        "conversation is one record. This changes what the model sees.",
    )
    restore_tool_calls: bool = Field(
        default=False,
        description="With --preserve-history, put back a sampled tool call whenever its id "
        "matches, even if the agent changed its arguments.",
    )
    history_cache_mb: int = Field(
        default=256,
        ge=0,
        description="How much memory --preserve-history keeps ids in. Others come from the store.",
    )
    run: Annotated[str, AfterValidator(lambda name: check_name("run", name))] | None = Field(
        default=None, description="The run of calls that name none."
    )
    logprobs_mode: Literal["raw", "processed", "unknown"] = Field(
        default="unknown",
        description="Whether the engine's logprobs are from before (raw) or after temperature.",
    )
    pin: Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_check_pins)] = Field(
        default=[],
        description="NAME=VALUE, used in place of the agent's: model, a sampling setting, or "
        "max_tokens as a cap. May be repeated.",
    )
    top_logprobs: int = Field(
        default=0, ge=0, le=1024, description="Also capture this many of the likeliest tokens."
    )
    routed_experts: int = Field(
        default=0,
        ge=0,
        description="Also capture routed experts, of a model that picks this many for a token.",
    )
    require_capture: bool = Field(
        default=False, description="Refuse calls that cannot be captured, rather than serve them."
    )
    max_journal_mb: int = Field(
        default=10_240, ge=1, description="How large the journal may grow while SQL is away."
    )

    @model_validator(mode="after")
    def _check_preserving(self) -> Self:
        if self.restore_tool_calls and not self.preserve_history:
            raise ValueError("--restore-tool-calls needs --preserve-history")
        if self.preserve_history and self.engine == "generic":
            raise ValueError("--preserve-history needs vLLM or SGLang, not --engine generic")
        return self
