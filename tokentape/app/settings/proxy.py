"""How calls are relayed."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tokentape.app.settings.store import Settings
from tokentape.model.names import check_name


def _check_upstream(url: str) -> str:
    from tokentape.proxy.upstream import parse_url  # Commands that do not serve need no aiohttp.

    parse_url(url)
    return url


class ProxySettings(Settings):
    upstream: Annotated[str, AfterValidator(_check_upstream)] = Field(
        description="The engine's address, with or without /v1.", repr=False
    )
    engine: Literal["auto", "vllm", "sglang", "generic"] = Field(
        default="auto", description="What the upstream is. By default it is asked."
    )
    upstream_key: str | None = Field(
        default=None, description="The key sent upstream, in place of the agent's.", repr=False
    )
    run: Annotated[str, AfterValidator(lambda name: check_name("run", name))] | None = Field(
        default=None, description="The run of calls that name none."
    )
    logprobs_mode: Literal["raw", "processed", "unknown"] = Field(
        default="unknown",
        description="Whether the engine's logprobs are from before (raw) or after temperature.",
    )
