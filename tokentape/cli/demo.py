"""`tokentape demo`: the whole way from call to export, on recorded engine traffic."""

import logging
import signal
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field
from rich.table import Table

from tokentape.app import logs
from tokentape.app.settings import ServerSettings, Settings
from tokentape.cli.export import ExportOptions, export
from tokentape.cli.options import FilterOptions
from tokentape.cli.output import out
from tokentape.cli.serve import listen
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import printable

if TYPE_CHECKING:
    import httpx


class DemoOptions(Settings):
    keep: bool = Field(default=False, description="Leave the server up until Ctrl-C.")
    port: int | None = Field(
        default=None, ge=0, le=65535, description="By default 8400 with --keep, else a free one."
    )
    data_dir: Path | None = Field(
        default=None, description="Keep the data and the export here, not in a temporary folder."
    )


def demo(options: DemoOptions) -> None:
    """Run the proxy, store, worker and export on recorded vLLM traffic. Needs no GPU."""
    import httpx  # Other commands need no server.

    from tokentape.app.replay import Replay, load_recording
    from tokentape.app.server import App
    from tokentape.app.serving import serving

    logs.configure(logging.WARNING)
    recording = load_recording()
    out.print(f"This is a recording: {recording['source']}.", style="bold")
    out.print("The engine is replayed. The proxy, store, worker and export are the real ones.\n")
    with ExitStack() as stack:
        listener = listen(
            "127.0.0.1", 8400 * options.keep if options.port is None else options.port
        )
        folder = options.data_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        replay = serving(Replay(recording), listen("127.0.0.1", 0), lifespan=False)
        # Built without the environment, so that the demo never writes to the user's own database.
        settings = ServerSettings.model_construct(
            upstream=[stack.enter_context(replay)], data_dir=folder, run="demo", logprobs_mode="raw"
        )
        url = stack.enter_context(serving(App(settings), listener))
        client = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
        for rollout in recording["rollouts"]:
            _play(client, rollout)
        _show(client)
        destination = ExportOptions.model_construct(data_dir=folder)
        export(str(folder / "export"), destination, FilterOptions.model_construct())
        if options.keep:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                out.print(f"\nStill serving: {url}/ui/ and {url}/api/v1/trajectories")
                out.print("Ctrl-C ends the demo.")
                threading.Event().wait()
        elif options.data_dir is None:
            out.print("\nThat folder is temporary. Pass --keep or --data-dir to look around.")


def _play(client: "httpx.Client", rollout: JsonObject) -> None:
    """Call plain /v1 as an agent would, then reward the trajectory that the proxy named."""
    for call in rollout["calls"]:
        reply = client.post("/v1/chat/completions", json=call["request"]).raise_for_status()
    labels = {"reward": rollout["reward"], "group": rollout["task"], "finished": True}
    path = f"/api/v1/trajectories/{reply.headers['x-trajectory-id']}"
    client.patch(path, json=labels).raise_for_status()


def _show(client: "httpx.Client") -> None:
    def get(path: str) -> list[JsonObject]:
        return jsonio.objects(client.get(f"/api/v1{path}").raise_for_status().json()["data"])

    table = Table("trajectory", "group", "calls", "reward", "tokens", "loss", "split", box=None)
    for trajectory in get("/trajectories"):
        cells = [trajectory[name] for name in ("id", "group", "exchange_count", "reward")]
        for record in get(f"/trajectories/{trajectory['id']}/records"):
            split = record["split_reason"]["kind"] if record["split_reason"] else ""
            cells += [len(record["token_ids"]), sum(record["loss_mask"]), split]
            table.add_row(*map(str, cells))
            cells = [""] * 4
    out.print(table)
    exchange = get(f"/trajectories/{get('/trajectories')[0]['id']}/exchanges")[0]
    generation = exchange["generations"][0]
    reply = printable(exchange["response"]["choices"][0]["message"]["content"])
    out.print(f"\nThe first reply, as the agent saw it: {reply}")
    out.print(f"  sampled ids: {generation['token_ids']}")
    out.print(f"  logprobs:    {[round(value, 2) for value in generation['logprobs']]}\n")
