"""Turning a settings class into a command's options, so that each option is declared once."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tokentape.app.settings.store import ENV_PREFIX, Settings
from tokentape.cli.output import CommandError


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
    option = typer.Option(flag, help=field.description, envvar=ENV_PREFIX + name.upper())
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
        return kind(
            **{name: values[name] for name in kind.model_fields if values[name] is not None}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        place = f"{_flag(str(problem['loc'][0]))}: " if problem["loc"] else ""
        raise CommandError(place + problem["msg"].removeprefix("Value error, "), 2) from None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
