"""Work that each test's server or client would repeat with the same result, done once."""

import asyncio
import functools
import ssl
from contextlib import suppress

import jinja2
import sqlalchemy as sa
import uvicorn.server

from tokentape.migrations import runner

_upgrade, _create_context = runner.upgrade, ssl.create_default_context
_first_upgrades = {}


def _upgrade_by_replay(connection):
    """Give an empty database the statements that Alembic gave the first one of its kind."""
    if sa.inspect(connection).get_table_names():
        _upgrade(connection)
    elif (kind := connection.dialect.name) in _first_upgrades:
        for statement in _first_upgrades[kind]:
            connection.exec_driver_sql(*statement)
    else:
        statements = []

        def note(_connection, _cursor, statement, parameters, *_):
            statements.append((statement, parameters))

        sa.event.listen(connection, "before_cursor_execute", note)
        _upgrade(connection)
        _first_upgrades[kind] = statements.copy()


class _CompiledStatements(dict):
    """SQLAlchemy keys its cache by an engine's own dialect object, and this one by its class."""

    def get(self, key):
        return super().get((type(key[0]), *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((type(key[0]), *key[1:]), compiled)


class _PromptServer(uvicorn.Server):
    """Uvicorn looks at `should_exit` every 0.1 s. This one is woken by it."""

    _wake = None

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "should_exit" and self._wake:
            with suppress(RuntimeError):  # Its loop has closed.
                self._wake()

    async def main_loop(self):
        woken = asyncio.Event()
        self._wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        if not await self.on_tick(0):
            await woken.wait()


class _AsyncioWithShortSleeps:
    """For uvicorn's shutdown, which waits in steps of 0.1 s."""

    def __getattr__(self, name):
        return getattr(asyncio, name)

    def sleep(self, _seconds):
        return asyncio.sleep(0.002)


def _once_for_each_source(method):
    """Hundreds of chat templates pass through several tests, which is more than any cache holds."""
    results = {}

    def shared(environment, source, *arguments, **options):
        if arguments or options or not isinstance(source, str):
            return method(environment, source, *arguments, **options)
        settings = (environment.trim_blocks, environment.lstrip_blocks, environment.autoescape)
        key = (type(environment), *settings, *environment.extensions, source)
        if key not in results:
            results[key] = method(environment, source)
        return results[key]

    return shared


_context_trusting = functools.cache(_create_context)


def _shared_context(*arguments, **options):
    """Each HTTP client reads the same bundle of certificates, for 30 ms."""
    create = _context_trusting if options.get("cafile") else _create_context
    return create(*arguments, **options)


def migrate_for_real(patch):
    patch.setattr(runner, "upgrade", _upgrade)


def share_work(patch):
    patch.setattr(runner, "upgrade", _upgrade_by_replay)
    patch.setattr(ssl, "create_default_context", _shared_context)
    patch.setattr(uvicorn, "Server", _PromptServer)
    patch.setattr(uvicorn.server, "asyncio", _AsyncioWithShortSleeps())
    for name in ("compile", "parse"):
        method = getattr(jinja2.Environment, name)
        patch.setattr(jinja2.Environment, name, _once_for_each_source(method))
    options = {"compiled_cache": _CompiledStatements()}
    patch.setattr(
        sa, "create_engine", functools.partial(sa.create_engine, execution_options=options)
    )
