"""A request that has been admitted and read."""

import asyncio
import logging
from dataclasses import dataclass

from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.protocols.base import Previous, Translation, UntranslatableError, Wire
from tokentape.protocols.responses.references import referenced_responses, resolved
from tokentape.proxy.admission.previous import Responses
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.asgi import Headers, RefusalError

logger = logging.getLogger(__name__)

MAX_NESTING = 128
_NATIVE_LOOKUP_SECONDS = 1.0


@dataclass(slots=True)
class Incoming:
    method: str
    path: str
    query: bytes
    headers: Headers
    """Those that may go upstream."""
    identity: Identity
    body: bytes
    request: JsonObject
    """Empty if the body is no JSON object, which the engine can refuse in its own words."""


@dataclass(slots=True)
class AsChat:
    translation: Translation | None = None
    refusal: RefusalError | None = None
    """Why there is none. It ends the call only if the call has to be translated."""
    previous: Exchange | None = None

    def for_grouping(self, wire: Wire, request: JsonObject) -> JsonObject:
        """A native call may hold what Chat cannot, and must find its trajectory all the same."""
        return self.translation.chat_request if self.translation else _outline(wire, request)


def parse_request(body: bytes) -> JsonObject:
    try:
        value = jsonio.loads(body) if body else None
        is_too_deep = jsonio.is_deeper_than(value, MAX_NESTING)
    except ValueError as error:
        value, is_too_deep = None, isinstance(error, jsonio.TooDeepError)
    if is_too_deep:
        message = f"The request's JSON is nested more than {MAX_NESTING} levels deep."
        raise RefusalError(400, "json_too_deep", message)
    return as_object(value)


async def as_chat(wire: Wire, incoming: Incoming, responses: Responses, *, needed: bool) -> AsChat:
    """Translate a request. Unless that is `needed` to serve it, the store is not waited for."""
    found = AsChat()
    if wire.translate is None:
        return found
    try:
        if not incoming.request:
            raise RefusalError(400, "invalid_json", "The request body must be a JSON object.")
        request, previous, caller = incoming.request, None, incoming.identity.caller
        if (response_id := request.get("previous_response_id")) is not None:
            async with asyncio.timeout(None if needed else _NATIVE_LOOKUP_SECONDS):
                found.previous = await responses.find(str(response_id), caller)
            previous = _continuable(found.previous, response_id)
        if needed and (named := referenced_responses(request)):
            request = resolved(request, [await _stored(responses, name, caller) for name in named])
        found.translation = wire.translate(request, previous)
    except RefusalError as refusal:
        found.refusal = refusal
    except TimeoutError:
        found.refusal = RefusalError(503, "store_unavailable", "The store did not answer in time.")
    except UntranslatableError as error:
        found.refusal = RefusalError(400, "untranslatable", str(error))
    except Exception as error:
        logger.exception("A request could not be translated.")
        found.refusal = RefusalError(400, "untranslatable", f"The request is malformed: {error!r}")
    return found


async def _stored(responses: Responses, response_id: str, caller: str) -> JsonObject:
    exchange = await responses.find(response_id, caller)
    return (jsonio.load_object(exchange.response_body.raw) if exchange else None) or {}


def _outline(wire: Wire, request: JsonObject) -> JsonObject:
    try:
        return {"messages": wire.outline(request)} if wire.outline else {}
    except UntranslatableError:
        return {}


def _continuable(exchange: Exchange | None, response_id: object) -> Previous:
    if exchange is None or exchange.chat_body is None:
        message = f"Previous response with id {response_id!r} not found."
        raise RefusalError(400, "previous_response_not_found", message)
    # Parsed afresh, so that a remembered exchange does not keep the parsed conversation alive.
    bodies = (exchange.request_body, exchange.response_body, exchange.chat_body)
    return Previous(*(jsonio.load_object(body.raw) or {} for body in bodies))
