"""`tokentape demo`: the whole way from call to export, on recorded engine traffic."""

import logging
import secrets
import signal
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from pydantic import Field
from rich.text import Text

from tokentape.app import logs
from tokentape.app.building import make_reader, make_tokenizers, token_bytes
from tokentape.app.settings import DEFAULT_PORT, Settings
from tokentape.app.store import synced_database
from tokentape.capture_store.records import Built
from tokentape.cli.export import ExportOptions, export
from tokentape.cli.options import FilterOptions
from tokentape.cli.output import out
from tokentape.cli.serve import listen
from tokentape.model.record import SpanKind
from tokentape.viewer import terminal
from tokentape.viewer.conversations import main_conversation
from tokentape.viewer.tokens import Speller, stretches


class DemoOptions(Settings):
    keep: bool = Field(default=False, description="Leave the server up until Ctrl-C.")
    port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description=f"By default {DEFAULT_PORT} with --keep, else a free one.",
    )
    data_dir: Path | None = Field(
        default=None, description="Keep the data and the export here, not in a temporary folder."
    )


def demo(options: DemoOptions) -> None:
    """Run the proxy, store, worker and export on recorded vLLM traffic. Needs no GPU."""
    from tokentape.app.demo import roll_out, server  # Other commands need no server.
    from tokentape.app.replay import Replay, load_recording
    from tokentape.app.serving import serving

    logs.configure(logging.WARNING)
    recording = load_recording()
    out.print(f"This is a recording of vLLM {recording['version']}.", style="bold")
    out.print("Its tiny model is untrained, so a script chose the words. vLLM gave the logprobs.")
    out.print("The engine is replayed. The proxy, store, records and export are the real ones.")
    with ExitStack() as stack:
        port = DEFAULT_PORT * options.keep if options.port is None else options.port
        listener = listen("127.0.0.1", port)
        folder = options.data_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        replay = Replay(recording, folder / "tokenizer")
        engine = stack.enter_context(serving(replay, listen("127.0.0.1", 0), lifespan=False))
        settings = ExportOptions.model_construct(data_dir=folder)
        # A folder may hold an earlier demo, whose trajectories must not go on.
        split, whole = (f"{name}-{secrets.token_hex(3)}" for name in ("split", "preserved"))

        with server(engine, folder, listen("127.0.0.1", 0), preserves=False) as url:
            roll_out(url, split, recording["agent"], seed=0)
        _show_split(*_read(settings, split))
        url = stack.enter_context(server(engine, folder, listener, preserves=True))
        roll_out(url, whole, recording["agent"], seed=1)
        _show_spans(*_read(settings, whole))

        _heading("The records go to files for a trainer.")
        export(str(folder / "export"), settings, FilterOptions.model_construct())
        if options.keep:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                out.print(f"\nThe split: {url}/ui/trajectories/{split}")
                out.print(f"The one record: {url}/ui/trajectories/{whole}")
                out.print(f"Still serving: {url}/ui/ and {url}/api/v1/trajectories")
                out.print("Ctrl-C ends the demo.")
                threading.Event().wait()
        elif options.data_dir is None:
            out.print("That folder is temporary.")
            out.print("\nFor the viewer, run `tokentape demo --keep` or `make demo KEEP=1`.")


def _read(settings: ExportOptions, name: str) -> tuple[Built, Speller]:
    with synced_database(settings) as database:
        built = make_reader(settings, database).read(name)
    assert built is not None
    return built, Speller(partial(token_bytes, make_tokenizers(settings)), built)


def _show_split(built: Built, speller: Speller) -> None:
    _heading("An agent runs a tool loop through the proxy. Only its base URL has changed.")
    tree = main_conversation(list(built.exchanges.values()))
    assert tree is not None
    _print(terminal.messages(tree, full=False))

    _heading("The engine's exact ids show that this rollout split into two training records.")
    out.print("At the second question, the chat template dropped what the model had thought.")
    _print(terminal.record_list(built))
    for parting in filter(None, map(speller.parting, built.records)):
        _print(terminal.split(parting))


def _show_spans(built: Built, speller: Speller) -> None:
    _heading("The same rollout through `serve --preserve-history` is one record.")
    out.print("Each span says where its tokens came from, and only sampled tokens are trained.")
    out.print("The spans between these are the template's own, such as role headers.")
    (record,) = built.records
    _print(terminal.record_list(built))
    parts = [part for part in stretches(record) if part.kind != SpanKind.SCAFFOLD]
    _print(terminal.spans(record, parts, speller, full=False))


def _heading(text: str) -> None:
    out.print(f"\n{text}", style="bold underline")


def _print(lines: list[Text]) -> None:
    for line in lines:
        out.print(line)
