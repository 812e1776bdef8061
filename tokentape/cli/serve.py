"""`tokentape serve`."""

import socket

from tokentape.app.settings.server import ServerSettings
from tokentape.cli.output import CommandError, err


def serve(settings: ServerSettings) -> None:
    """Relay and record agents' calls, and serve the REST API."""
    from tokentape.app.listening import make_server, url_of  # Other commands need no server.
    from tokentape.app.server import App

    listener = listen(settings.host, settings.port)
    app = App(settings)
    url = url_of(listener)
    err.print(f"Tokentape is listening on {url}. Point agents at it: OPENAI_BASE_URL={url}/v1")
    make_server(app).run([listener])


def listen(host: str, port: int) -> socket.socket:
    from tokentape.app.listening import bind

    try:
        return bind(host, port)
    except OSError as error:
        raise CommandError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


COMMANDS = {"serve": serve}
