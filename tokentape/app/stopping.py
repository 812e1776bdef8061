"""Ending a server so that every request gets an answer."""

import asyncio
import logging
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokentape.api.responses import error_response
from tokentape.cluster.controls import Controls
from tokentape.proxy.asgi import RefusalError, interrupt, refusal_in

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 2
"""How long a request has to write its refusal."""

_RECHECK_SECONDS = 0.1


async def end_requests(running: set[asyncio.Task[Any]], controls: Controls, seconds: float) -> None:
    """Refuse the calls that wait in a pause at once, and all other requests after `seconds`."""
    refusal = RefusalError(503, "shutting_down", "Tokentape is shutting down. Try again.")
    deadline = time.monotonic() + seconds
    while True:
        for task in controls.waiting:
            interrupt(task, refusal)
        await asyncio.sleep(_RECHECK_SECONDS)
        if time.monotonic() >= deadline:
            break
    if running:
        logger.warning("Ending %d requests that have outlasted --drain-seconds.", len(running))
    while True:  # The second time ends those whose clients do not read.
        for task in running:
            interrupt(task, refusal)
        await asyncio.sleep(ANSWER_SECONDS)


async def answer_if_interrupted(api: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Serve a request of REST or the viewer. The proxy answers in each protocol's shape itself."""
    has_started = False

    async def send_and_note(message: Message) -> None:
        nonlocal has_started
        has_started = True
        await send(message)

    try:
        await api(scope, receive, send_and_note)
    except asyncio.CancelledError as cancellation:
        if not (refusal := refusal_in(cancellation)):
            raise
        if not has_started:
            await error_response(refusal.status, refusal.message)(scope, receive, send)
