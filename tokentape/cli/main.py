"""The `tokentape` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tokentape.app import logs
from tokentape.capture_store.database import StoreError
from tokentape.cli import demo, doctor, export, imports, inspect, maintenance, serve, verify
from tokentape.cli.options import with_settings
from tokentape.cli.output import CommandError, err, out
from tokentape.model.libraries import LibraryVersionError
from tokentape.model.names import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (
    demo.demo,
    doctor.doctor,
    export.export,
    imports.import_,
    imports.reward,
    inspect.list_,
    inspect.show,
    maintenance.worker,
    maintenance.rebuild,
    maintenance.prune,
    maintenance.migrate,
    serve.serve,
    verify.verify,
):
    app.command(_command.__name__.removesuffix("_"))(with_settings(_command))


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
    except (CommandError, LibraryVersionError, StoreError, OSError) as error:
        err.print(f"Error: {printable(str(error))}", style="red")
        sys.exit(error.status if isinstance(error, CommandError) else 1)
