"""`tokentape serve`."""

import logging
import resource
import socket
from contextlib import closing, suppress

from tokentape.app import logs
from tokentape.app.settings import ServerSettings
from tokentape.app.store import claim_journal, open_database
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.cli.output import CommandError
from tokentape.engines.base import NATIVE_ADVICE

logger = logging.getLogger(__name__)

_OPEN_FILES = 65_536
# "Every address" can be listened on, but not connected to.
_LOOPBACK_IN = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve(settings: ServerSettings) -> None:
    """Relay and record agents' calls, and serve the REST API and the viewer."""
    from tokentape.app import serving

    logs.use_format(settings.log_format)
    _allow_many_connections()
    listener = listen(settings.host, settings.port)
    # A store that is set up wrongly ends the command here. One that is only away does not.
    with closing(open_database(settings)) as database, suppress(StoreUnavailableError):
        claim_journal(settings, database).close()
        database.check_schema()
    if settings.api_key and not settings.admin_key:
        logger.warning("Without --admin-key, an agent on this machine can set its own reward.")
    _tell_addresses(*listener.getsockname()[:2])
    in_database = f", and the database is {database.name}" if settings.db else ""
    logger.info("The data folder is %s%s", settings.data_dir.absolute(), in_database)
    if settings.native:
        logger.warning(NATIVE_ADVICE)
    serving.run(settings, listener)


def _tell_addresses(host: str, port: int) -> None:
    from tokentape.app.serving import url_at

    url = url_at(_LOOPBACK_IN.get(host, host), port)
    logger.info(
        "Tokentape is listening on %s. For agents: OPENAI_BASE_URL=%s/v1", url_at(host, port), url
    )
    logger.info("The viewer is at %s/ui/", url)
    if host in _LOOPBACK_IN:
        name = url_at(socket.gethostname(), port)
        logger.info("From other machines, use this one's address or name, such as %s/v1", name)


def listen(host: str, port: int) -> socket.socket:
    from tokentape.app.serving import bind

    try:
        return bind(host, port)
    except OSError as error:
        raise CommandError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


def _allow_many_connections() -> None:
    """Each stream takes two sockets, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
