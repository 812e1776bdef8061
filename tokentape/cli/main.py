"""The `tokentape` command."""

import pkgutil
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from tokentape import cli
from tokentape.app import logs
from tokentape.capture_store.database import StoreError
from tokentape.cli.options import with_settings
from tokentape.cli.output import CommandError, err, out
from tokentape.model.names import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
# A module of this package adds commands by naming them in its `COMMANDS`.
for _module in pkgutil.iter_modules(cli.__path__, f"{cli.__name__}."):
    for _name, _command in getattr(import_module(_module.name), "COMMANDS", {}).items():
        app.command(_name)(with_settings(_command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        out.print(f"tokentape {version('tokentape')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Record the exact token ids of LLM agent calls, and turn them into training records."""


def main() -> None:
    logs.configure()
    try:
        app(prog_name="tokentape")
    except (CommandError, StoreError, OSError) as error:
        err.print(f"Error: {printable(str(error))}", style="red")
        sys.exit(error.status if isinstance(error, CommandError) else 1)
