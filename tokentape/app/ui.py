"""Wiring the viewer into the server."""

from functools import partial

from fastapi import FastAPI
from starlette.responses import RedirectResponse

from tokentape.api.backend import Backend
from tokentape.app.building import token_bytes
from tokentape.app.worker_process import WorkerProcess
from tokentape.viewer.app import create_viewer
from tokentape.viewer.source import Source


def mount_viewer(api: FastAPI, backend: Backend, worker: WorkerProcess) -> None:
    """Serve the viewer at /ui/, and lead a browser there from the server's bare address."""
    spell = partial(worker.call, token_bytes)
    source = Source(backend.database, backend.records, backend.sync, spell)
    api.mount("/ui", create_viewer(source))
    api.add_route("/", lambda _: RedirectResponse("ui/"), include_in_schema=False)
