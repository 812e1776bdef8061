"""Wiring the viewer into the server."""

from fastapi import FastAPI

from tokentape.api.backend import Backend
from tokentape.app.settings.server import ServerSettings


def mount_viewer(api: FastAPI, backend: Backend, settings: ServerSettings) -> None:
    """Serve the viewer at /ui/."""
