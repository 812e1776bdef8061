"""What an agent sent, and the same as Chat."""

import asyncio
import logging
from dataclasses import dataclass, field, replace

from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, GroupedBy
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.protocols.base import Previous, Translation, UntranslatableError, Wire
from tokentape.protocols.responses.items import referenced_responses, resolved
from tokentape.proxy.admission.previous import Responses
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.asgi import Headers, RefusalError
from tokentape.proxy.offloading import off_loop

logger = logging.getLogger(__name__)

MAX_NESTING = 128
_BYTES_FOR_A_MESSAGE = 512
_NATIVE_LOOKUP_SECONDS = 1.0
_ONLY_NATIVE = "The request holds something that has no form in Chat Completions."


@dataclass(frozen=True, slots=True)
class Call:
    wire: Wire
    identity: Identity
    body: bytes
    request: JsonObject
    """Empty if the body is no JSON object, which the engine can refuse in its own words."""
    method: str = "POST"
    path: str = ""
    query: bytes = b""
    headers: Headers = field(default_factory=list)
    """Those that may go upstream."""
    secret: bytes = b""
    translation: Translation | None = None
    """The call as Chat. It is also made for a native call, whose exchange needs that form."""
    untranslatable: RefusalError | None = None
    """Why Chat cannot serve it. That ends the call only if the call has to be translated."""

    @property
    def size(self) -> int:
        """The work of reading it, in bytes. A message costs much the same however short it is."""
        items = self.request.get("messages") or self.request.get("input")
        return len(self.body) + (_BYTES_FOR_A_MESSAGE * len(items) if type(items) is list else 0)

    def for_grouping(self) -> JsonObject:
        """A native call may hold what Chat cannot, and must find its trajectory all the same."""
        if self.translation:
            return self.translation.chat_request
        read = self.wire.groupable_messages
        try:
            return {"messages": read(self.request)} if read else self.request
        except UntranslatableError:
            return {}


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


async def with_translation(call: Call, responses: Responses, *, needed: bool) -> Call:
    """Unless the translation is `needed` to serve the call, the store is not waited for."""
    if (translate := call.wire.translate) is None:
        return call
    try:
        if not call.request:
            raise RefusalError(400, "invalid_json", "The request body must be a JSON object.")
        request, previous, caller = call.request, None, call.identity.caller
        if (response_id := request.get("previous_response_id")) is not None:
            async with asyncio.timeout(None if needed else _NATIVE_LOOKUP_SECONDS):
                exchange, run = await responses.find(str(response_id), caller) or (None, None)
            if exchange and call.identity.trajectory is None:
                identity = call.identity.or_in(exchange.trajectory_id, GroupedBy.PREVIOUS_RESPONSE)
                identity = identity._replace(run=identity.run or run)
                call = replace(call, identity=identity)
            previous = _continuable(exchange, response_id)
        if needed and (named := referenced_responses(request)):
            bodies = [await responses.body(name, caller) for name in named]
            request = resolved(request, [jsonio.load_object(body) or {} for body in bodies])
        translation = await off_loop(call.size, translate, request, previous)
        if translation.has_stand_ins and not needed:
            return replace(call, untranslatable=RefusalError(400, "untranslatable", _ONLY_NATIVE))
        call = replace(call, translation=translation)
        if translation.refusal is None:
            return call
        refusal = RefusalError(400, "untranslatable", translation.refusal)
    except RefusalError as error:
        refusal = error
    except TimeoutError:
        refusal = RefusalError(503, "store_unavailable", "The store did not answer in time.")
    except UntranslatableError as error:
        refusal = RefusalError(400, "untranslatable", str(error))
    except Exception as error:
        logger.exception("A request could not be translated.")
        refusal = RefusalError(400, "untranslatable", f"The request is malformed: {error!r}")
    return replace(call, untranslatable=refusal)


def _continuable(exchange: Exchange | None, response_id: object) -> Previous:
    if (previous := Previous.of(exchange)) is None:
        message = f"Previous response with id {response_id!r} not found."
        raise RefusalError(400, "previous_response_not_found", message)
    return previous
