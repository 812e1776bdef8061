"""Turning a settings class into a command's options, so that each option is declared once."""

import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typer
from pydantic import Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from tokentape.app.settings import ENV_PREFIX, Settings, is_service_link
from tokentape.cli.output import CommandError
from tokentape.model import clock
from tokentape.model.jsonio import fields_set
from tokentape.model.terms import checked_phrase
from tokentape.model.trajectory import KEYED_FILTERS, MAX_LENGTH, Filters, keyed_value, split_pair
from tokentape.model.validating import cause_of


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose type is a settings class by one option for each field."""
    hints = get_type_hints(command)
    classes = {n: t for n, t in hints.items() if inspect.isclass(t) and issubclass(t, Settings)}
    own = [p for p in inspect.signature(command).parameters.values() if p.name not in classes]
    fields = {name: f for kind in classes.values() for name, f in kind.model_fields.items()}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        settings = {name: _validated(kind, values) for name, kind in classes.items()}
        command(**{parameter.name: values[parameter.name] for parameter in own}, **settings)

    parameters = [*own, *(_option(name, field) for name, field in fields.items())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    # A switch that can also be unset needs a way to say no.
    flag = f"{_flag(name)}/--not-{name}" if field.annotation == bool | None else _flag(name)
    variable = ENV_PREFIX + name.upper()
    is_ours = name != "port" or not is_service_link(os.environ.get(variable))
    option = typer.Option(flag, help=field.description, envvar=variable if is_ours else None)
    default = inspect.Parameter.empty if field.is_required() else field.default
    annotation: Any = Annotated[_plain(field.annotation), option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _plain(annotation: Any) -> Any:
    """Remove pydantic's validators, which Typer cannot read, from an optional type."""
    if get_origin(annotation) in (Union, types.UnionType):
        return _plain(get_args(annotation)[0]) | None
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _validated(kind: type[Settings], values: dict[str, Any]) -> Settings:
    try:
        return kind(**fields_set(values, *kind.model_fields))
    except ValidationError as error:
        problem = error.errors()[0]
        place = f"{_flag(str(problem['loc'][0]))}: " if problem["loc"] else ""
        raise CommandError(place + cause_of(problem), 2) from None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class FilterOptions(Settings):
    model: str | None = Field(default=None, description="Only this model.")
    run: str | None = Field(default=None, description="Only this run.")
    group: str | None = Field(default=None, description="Only this group.")
    since: str | None = Field(default=None, description="Begun at or after this ISO 8601 time.")
    until: str | None = Field(default=None, description="Begun before this ISO 8601 time.")
    min_reward: float | None = Field(
        default=None, allow_inf_nan=False, description="With at least this reward."
    )
    max_reward: float | None = Field(
        default=None, allow_inf_nan=False, description="With at most this reward."
    )
    finished: bool | None = Field(default=None, description="Only finished, or only unfinished.")
    metadata: list[str] | None = Field(
        default=None, description="KEY=VALUE that the metadata must hold. May be repeated."
    )
    q: str | None = Field(default=None, description="With this phrase in the conversation.")
    tool: str | None = Field(default=None, description="With a call to this tool.")
    user: str | None = Field(default=None, description="With a request that named this user.")
    request_metadata: list[str] | None = Field(
        default=None, description="KEY=VALUE in a request's own metadata. May be repeated."
    )
    min_length: int | None = Field(
        default=None, ge=0, le=MAX_LENGTH, description="With at least this many tokens in all."
    )
    max_length: int | None = Field(
        default=None, ge=0, le=MAX_LENGTH, description="With at most this many tokens in all."
    )
    min_metric: list[str] | None = Field(
        default=None, description="KEY=VALUE that a metric must reach. May be repeated."
    )
    max_metric: list[str] | None = Field(
        default=None, description="KEY=VALUE that a metric must not exceed. May be repeated."
    )

    @field_validator("q")
    @classmethod
    def _check_phrase(cls, text: str | None) -> str | None:
        return None if text is None else checked_phrase(text)

    @field_validator("since", "until")
    @classmethod
    def _check_time(cls, text: str | None) -> str | None:
        if text is not None:
            clock.from_iso(text)
        return text

    @field_validator(*KEYED_FILTERS)
    @classmethod
    def _check_pairs(cls, pairs: list[str] | None, info: ValidationInfo) -> list[str] | None:
        for pair in pairs or ():
            keyed_value(str(info.field_name), split_pair(pair)[1])
        return pairs

    def to_filters(self) -> Filters:
        keyed: dict[str, Any] = {}
        for kind in KEYED_FILTERS:
            pairs = map(split_pair, getattr(self, kind) or ())
            keyed[kind] = tuple((key, keyed_value(kind, value)) for key, value in pairs)
        return Filters(
            **self.model_dump(exclude={"since", "until", *keyed}),
            since=clock.from_iso(self.since) if self.since else None,
            until=clock.from_iso(self.until) if self.until else None,
            **keyed,
        )
