"""How records are built."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from tokentape.app.settings.store import StoreSettings
from tokentape.model import jsonio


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
