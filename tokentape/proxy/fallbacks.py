"""What we add to a request must not break it. So a refused call is sent again with less."""

from tokentape.engines.base import NO_EXTRAS, Ask
from tokentape.model import jsonio
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import as_object
from tokentape.protocols.choices import error_message
from tokentape.proxy.call import Call
from tokentape.proxy.preserving.preserver import send_as_is
from tokentape.proxy.steering import OUTPUT_LIMITS
from tokentape.tokenization.prefixes.misses import Miss

# Engines word a refusal of our switches in many ways, so any refusal of the body counts.
REFUSED = (400, 422)


def has_additions(call: Call) -> bool:
    return bool(call.ask.switches or (call.preserved and call.preserved.fields))


def refusal_in(first_line: bytes) -> tuple[int, bytes] | None:
    """vLLM checks sampling settings only once its stream has begun, and refuses in an event."""
    if b'"error"' not in first_line[:32]:
        return None
    body = first_line.removeprefix(b"data:")
    event = jsonio.load_object(body) or {}
    status = (as_object(event.get("error")) or event).get("code")
    return (status, body) if status in REFUSED else None


def give_up_something(call: Call, status: int, body: bytes) -> None:
    """Take the least needed of our additions out of a call that was refused with them."""
    message = error_message(jsonio.load_object(body) or {}) or f"HTTP {status}"
    protocol = call.upstream_wire.protocol
    if call.preserved and call.preserved.fields:
        send_as_is(call, Miss.REFUSED, f"The preserved prompt got HTTP {status}.")
    elif (
        protocol is Protocol.CHAT and "max_tokens" in call.pins and call.engine.lacks_room(message)
    ):
        # The context ends before the cap does, so it holds without being sent.
        call.pins = {name: value for name, value in call.pins.items() if name not in OUTPUT_LIMITS}
    elif (plain := call.engine.ask(protocol, call.upstream_request)).switches != call.ask.switches:
        call.ask, call.extras, call.refused = plain, NO_EXTRAS, ("extras_refused", message)
    else:
        call.ask, call.refused = Ask(), ("switches_refused", message)
