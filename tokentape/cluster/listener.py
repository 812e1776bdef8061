"""Receiving PostgreSQL's notifications."""

import selectors
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection

from tokentape.capture_store.database import Database, StoreError

_RETRY_SECONDS = 1.0


class Listener:
    """Calls `receive` with each message, in its own thread, and with None if some may be lost.

    SQLite has no notifications, and none come through a pooler. Then it never listens.
    """

    def __init__(
        self, database: Database, channels: Sequence[str], receive: Callable[[str | None], None]
    ) -> None:
        self.is_listening = False
        self._database, self._channels, self._receive = database, channels, receive
        self._stopping = threading.Event()
        self._alarm: socket.socket | None = None

    def start(self) -> None:
        if not self._database.is_sqlite:
            self._alarm, bell = socket.socketpair()
            threading.Thread(target=self._run, args=[bell], name="listen", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        if self._alarm:
            self._alarm.close()

    def _run(self, bell: socket.socket) -> None:
        with bell:
            while True:
                with suppress(StoreError, OSError), self._database.own_session() as session:
                    if session is None:
                        return
                    try:
                        self._listen(session, bell)
                    finally:
                        self.is_listening = False
                        self._receive(None)
                if self._stopping.wait(_RETRY_SECONDS):
                    return

    def _listen(self, session: Connection, bell: socket.socket) -> None:
        driver: Any = session.connection.driver_connection
        session.exec_driver_sql("; ".join(f'LISTEN "{name}"' for name in self._channels))
        self.is_listening = True
        self._receive(None)
        # Keepalives end a connection whose server has vanished.
        with selectors.DefaultSelector() as selector, suppress(session.dialect.loaded_dbapi.Error):
            for source in (driver.fileno(), bell):
                selector.register(source, selectors.EVENT_READ)
            while not self._stopping.is_set():
                driver.pgconn.consume_input()
                while notice := driver.pgconn.notifies():
                    self._receive(notice.extra.decode(errors="replace"))
                selector.select()
