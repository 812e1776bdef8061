"""Wiring the proxy."""

from collections.abc import Callable

from tokentape.app.settings.server import ServerSettings
from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.responses import find_response
from tokentape.engines.base import Extras
from tokentape.model.exchange import Exchange
from tokentape.proxy.access import Access
from tokentape.proxy.app import Proxy
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.capturing import Capturing, Sink
from tokentape.proxy.dispatch import Dispatcher
from tokentape.proxy.pool import Pool
from tokentape.proxy.preserving.preserver import Preserver
from tokentape.proxy.previous import Lookup, Responses
from tokentape.proxy.steering import Steering


def make_proxy(
    settings: ServerSettings,
    pool: Pool,
    steering: Steering,
    sink: Sink,
    lookup: Lookup,
    preserver: Preserver | None,
) -> Proxy:
    extras = Extras(settings.top_logprobs, settings.routed_experts)
    capturing = Capturing(
        sink,
        steering,
        Responses(lookup),
        logprobs_mode=settings.logprobs_mode,
        required=settings.require_capture,
        preserver=preserver,
    )
    return Proxy(
        Access(settings.api_key, settings.admin_key, any_host=settings.insecure),
        Dispatcher(pool, steering, extras, native=settings.native, preserver=preserver),
        capturing,
        run=settings.run,
    )


def response_lookup(database: Database, sync: Callable[[], None]) -> Lookup:
    def find(response_id: str, caller: str) -> Exchange | None:
        with database.reading() as connection:
            return find_response(connection, response_id, caller)

    def lookup(response_id: str, caller: str) -> Exchange | None:
        try:
            if exchange := find(response_id, caller):
                return exchange
            sync()  # It may still be in a journal.
            return find(response_id, caller)
        except StoreError as error:
            message = f"The response {response_id!r} cannot be looked up: the store is unavailable."
            raise RefusalError(503, "store_unavailable", message) from error

    return lookup
