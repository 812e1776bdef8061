"""What the routes read from and write to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.membership import Cluster
from tokentape.model.jsonio import JsonObject
from tokentape.worker.reader import RecordReader


@dataclass(frozen=True, slots=True)
class Backend:
    database: Database
    recorder: Recorder
    records: RecordReader
    cluster: Cluster
    upstreams: Callable[[], list[JsonObject]]
    admin_key: str | None


async def _as_it_is(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


UnsyncedStore = Annotated[Backend, Depends(_as_it_is)]


def _up_to_date(backend: UnsyncedStore) -> Backend:
    backend.cluster.sync()
    return backend


Store = Annotated[Backend, Depends(_up_to_date)]
