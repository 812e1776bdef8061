"""The server as a guest in someone else's ASGI server or application."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from tokentape.api.responses import error_response
from tokentape.app.server import App
from tokentape.app.settings import ServerSettings
from tokentape.model import jsonio

_THE_HOSTS_OPTIONS = {"host", "port", "workers", "drain_seconds", "log_format"}
# The host adds its own, and neither may come twice.
_THE_HOSTS_HEADERS = (b"date", b"server")
_NOT_RUNNING = (
    "Tokentape's background tasks are not running. An application that mounts it must run "
    "`app.lifespan()` around its own lifetime, as with FastAPI(lifespan=app.lifespan)."
)


class EmbeddedApp(App):
    _has_started = _is_running = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_as_guest(message: Message) -> None:
            if message["type"] == "http.response.start":
                kept = [h for h in message["headers"] if h[0].lower() not in _THE_HOSTS_HEADERS]
                message = {**message, "headers": kept}
            await send(message)

        if scope["type"] == "http" and not self._is_running:
            await error_response(503, _NOT_RUNNING)(scope, receive, send)
        else:
            await super().__call__(scope, receive, send_as_guest)

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Run the background parts. An ASGI server does this itself, unless the app is mounted."""
        if self._has_started:
            raise RuntimeError("An app runs only once. Call tokentape.create_app() again.")
        self._has_started = True
        async with super().lifespan():
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False


def create_app(**options: Any) -> EmbeddedApp:
    """Return the server as an ASGI app. The keywords are the options of `tokentape serve`."""
    if unusable := options.keys() & _THE_HOSTS_OPTIONS:
        raise TypeError(f"{min(unusable)!r} is an option of the ASGI server that runs the app.")
    if unknown := options.keys() - ServerSettings.model_fields.keys():
        raise TypeError(f"{min(unknown)!r} is no option of `tokentape serve`.")
    given = {name: _as_text(name, value) for name, value in options.items() if value is not None}
    return EmbeddedApp(ServerSettings(**given))


def _as_text(name: str, value: Any) -> Any:
    """Spell a path or a dict as the command line would."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Mapping) and name == "chat_template_kwargs":
        return jsonio.dumps(dict(value)).decode()
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    # As one string, a folder's name would be split at its spaces.
    return [value] if name == "tokenizer" and isinstance(value, str) else value
