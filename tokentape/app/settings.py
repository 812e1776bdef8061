"""Settings. Each field is a command-line option, a `TOKENTAPE_` variable and a Python keyword."""

import ipaddress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from tokentape.cluster.controls import Pins
from tokentape.engines.registry import ENGINES
from tokentape.formats.textfiles import InputError, decoded, json_objects
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.libraries import LibraryVersionError, require
from tokentape.model.names import upstream_name
from tokentape.model.validating import name_of

DEFAULT_PORT = 8400
ENV_PREFIX = "TOKENTAPE_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        extra="forbid",
        hide_input_in_errors=True,
    )


class StoreSettings(Settings):
    data_dir: Path = Field(
        default=Path("tokentape-data"), description="The folder for the journal and SQLite."
    )
    db: str | None = Field(
        default=None,
        description="A postgresql:// or sqlite:/// URL. By default, SQLite in the data folder.",
        repr=False,
    )

    replica_timeout: float = Field(
        default=60,
        gt=0,
        description="Seconds of silence after which a proxy is no longer waited for.",
    )

    @property
    def sqlite_file(self) -> Path:
        return self.data_dir / "tokentape.db"


class BuildSettings(StoreSettings):
    """For every command that may have to build records."""

    tokenizer: list[str] | None = Field(
        default=None,
        description="[MODEL=]NAME_OR_PATH: a hub id or a folder, for one model or for all. Can be "
        "repeated. By default, the tokenizer that the engine says it loaded.",
    )
    chat_template: str | None = Field(
        default=None,
        description="The template that the engine was started with, as a file or as text.",
    )
    chat_template_kwargs: str | None = Field(
        default=None, description="The engine's default template arguments, as a JSON object."
    )
    trust_remote_code: bool = Field(
        default=False, description="Let a tokenizer run code from its model's repository."
    )

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _check_tokenizers(cls, given: Any) -> Any:
        entries = given.split() if isinstance(given, str) else given
        models = [split_tokenizer(entry)[0] for entry in entries or []]
        if len(set(models)) < len(models):
            raise ValueError("give at most one tokenizer for each model, and one for all others")
        return entries

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, given: str | None) -> str | None:
        if given is None:
            return None
        try:
            template = given if "{" in given else Path(given).expanduser().read_text("utf-8")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"cannot read the template: {error}") from None
        if "{" not in template:
            raise ValueError(f"{given} holds no Jinja template")
        return template

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_arguments(cls, given: str | None) -> str | None:
        if given is not None and jsonio.load_object(given) is None:
            raise ValueError('expected a JSON object, such as {"enable_thinking": false}')
        return given


def split_tokenizer(entry: str) -> tuple[str | None, str]:
    """Return the model that `[MODEL=]NAME_OR_PATH` is for, and its tokenizer."""
    # Checkpoint folders are often called something like step=100.
    model, has_model, name = ("", "", entry) if Path(entry).is_dir() else entry.partition("=")
    if not entry or (has_model and not (model and name)):
        raise ValueError(f"expected NAME_OR_PATH or MODEL=NAME_OR_PATH, got {entry!r}")
    return (model, name) if has_model else (None, entry)


class WorkerSettings(BuildSettings):
    build_after: float = Field(
        default=15,
        ge=0,
        description="Seconds without a call after which an unfinished trajectory's records are "
        "built in the background. A read never waits for this.",
    )
    log_format: Literal["text", "json"] = Field(default="text", description="How to log.")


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


class EngineSettings(Settings):
    upstream: Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_check_upstreams)] = (
        Field(
            default=[],
            description="An engine's address, with or without /v1. May be repeated. Needed, "
            "except with --engine tinker.",
            repr=False,
        )
    )
    engine: Literal["auto", *ENGINES] = Field(  # type: ignore[valid-type]
        default="auto", description="What the upstreams are. By default they are asked."
    )


class UpstreamSettings(EngineSettings):
    token_route: bool = Field(
        default=False,
        description="Render prompts and parse replies here, and send the engine only token ids. "
        "For older engines and routers.",
    )
    response_template: str | None = Field(
        default=None,
        description="With --token-route, how to parse the model's replies: a transformers "
        "response template, as a JSON file or as text.",
    )

    @field_validator("response_template")
    @classmethod
    def _read_response_template(cls, given: str | None) -> str | None:
        if given is None or given.lstrip().startswith("{"):
            return given
        try:
            with Path(given).expanduser().open("rb") as file:
                found = [template for _, template in json_objects(decoded(file))]
        except (OSError, InputError) as error:
            raise ValueError(f"cannot read {given}: {error}") from None
        if len(found) != 1:
            raise ValueError(f"{given} must hold one JSON object, and holds {len(found)}")
        # A tokenizer's config has it under this name.
        return jsonio.dumps(found[0].get("response_template", found[0])).decode()

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "tinker":
            try:
                require("tinker", "0.43", "--engine tinker")
            except LibraryVersionError as error:
                raise ValueError(str(error)) from None
            from tinker.lib.base_url import resolve_base_url

            self.upstream = self.upstream or _check_upstreams([resolve_base_url()])
            self.token_route = True
        if not self.upstream:
            raise ValueError("--upstream is needed: the engine's address")
        return self

    @model_validator(mode="after")
    def _check_token_route(self) -> Self:
        if not self.token_route:
            if self.response_template is not None:
                raise ValueError("--response-template needs --token-route")
            return self
        if self.engine != "auto" and ENGINES[self.engine].token_call is None:
            raise ValueError(f"--token-route needs a known engine, not --engine {self.engine}")
        try:
            require("transformers", "5.25", "--token-route")
        except LibraryVersionError as error:
            raise ValueError(str(error)) from None
        if self.response_template is not None:
            from tokentape.tokenization.templates.response_parser import ResponseTemplate

            try:
                ResponseTemplate(jsonio.loads(self.response_template))
            except ValueError as error:
                raise ValueError(f"--response-template is not valid: {error}") from None
        return self


class ProxySettings(UpstreamSettings):
    upstream_timeout: float = Field(
        default=3600,
        gt=0,
        allow_inf_nan=False,
        description="Seconds that an engine may take to begin a reply's body. Within the body it "
        "may be silent for a quarter of that. Time in a pause does not count.",
    )
    max_requests_mb: int = Field(
        default=2048, ge=1, description="How much of request bodies one process holds at once."
    )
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
    run: Annotated[str, name_of("run")] | None = Field(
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
    sampling_masks: bool = Field(
        default=False,
        description="With --token-route, also capture the tokens that top_p and top_k left to "
        "choose from.",
    )
    resume_aborted: bool = Field(
        default=False,
        description="With --token-route, go on with a reply that a weight update has aborted, "
        "once the engine is back.",
    )
    require_capture: bool = Field(
        default=False, description="Refuse calls that cannot be captured, rather than serve them."
    )
    max_journal_mb: int = Field(
        default=10_240, ge=1, description="How large the journal may grow while SQL is away."
    )
    no_journal_sync: bool = Field(
        default=False,
        description="End a reply before its call is on the disk. A power cut can then lose the "
        "newest calls.",
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.sampling_masks and not self.token_route:
            raise ValueError("--sampling-masks needs --token-route")
        if self.resume_aborted and not self.token_route:
            raise ValueError("--resume-aborted needs --token-route, to go on from the sampled ids")
        if self.resume_aborted and self.engine == "tinker":
            raise ValueError("--resume-aborted needs vLLM or SGLang: Tinker aborts no reply")
        if self.native and self.token_route:
            raise ValueError("--native leaves rendering to the engine, and --token-route does not")
        if self.restore_tool_calls and not self.preserve_history:
            raise ValueError("--restore-tool-calls needs --preserve-history")
        if self.preserve_history and self.engine == "generic":
            raise ValueError("--preserve-history needs vLLM or SGLang, not --engine generic")
        return self


# What a header can carry as one word.
_Key = Annotated[str, StringConstraints(pattern=r"^[!-~]+$")]


class KeySettings(Settings):
    api_key: _Key | None = Field(
        default=None, description="The key that admits agents to the model routes.", repr=False
    )
    admin_key: _Key | None = Field(
        default=None, description="The key for REST, the viewer and the metrics.", repr=False
    )
    upstream_key: _Key | None = Field(
        default=None, description="The key sent upstream, in place of the agent's.", repr=False
    )
    insecure: bool = Field(
        default=False, description="Listen beyond loopback, and under any name, without keys."
    )


class ServerSettings(KeySettings, WorkerSettings, ProxySettings):
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(
        default=DEFAULT_PORT, ge=0, le=65535, description="The port. 0 takes a free one."
    )
    workers: int = Field(default=1, ge=1, description="How many proxy processes share the port.")
    no_worker: bool = Field(
        default=False, description="Build no records in the background, only when they are read."
    )
    drain_seconds: int = Field(
        default=30, ge=0, description="How long running calls may go on after SIGTERM."
    )

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, given: Any) -> Any:
        return cls.model_fields["port"].default if is_service_link(given) else given

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.admin_key and self.admin_key == self.api_key:
            raise ValueError("--admin-key must differ from --api-key, or agents could set rewards")
        if not (self.insecure or _is_loopback(self.host) or (self.api_key and self.admin_key)):
            raise ValueError(
                f"on {self.host} other machines could use the engine and read or change all data. "
                "Set --api-key and --admin-key, or pass --insecure"
            )
        return self


def is_service_link(value: object) -> bool:
    """Kubernetes sets TOKENTAPE_PORT=tcp://IP:PORT in each pod if a Service is named tokentape."""
    return isinstance(value, str) and value.startswith("tcp://")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
