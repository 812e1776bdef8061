"""Wiring the viewer into the server."""

from fastapi import FastAPI

from tokentape.api.backend import Backend
from tokentape.app.worker_process import WorkerProcess
from tokentape.viewer.app import create_viewer
from tokentape.viewer.source import Source


def mount_viewer(api: FastAPI, backend: Backend, worker: WorkerProcess) -> None:
    """Serve the viewer at /ui/."""
    source = Source(backend.database, backend.records, backend.sync, lambda *_: None)
    api.mount("/ui", create_viewer(source))
