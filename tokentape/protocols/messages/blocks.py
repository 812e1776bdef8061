"""The parts of a reply as content blocks."""

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols.replies import Kind, Part

SIGNATURE = "tokentape"
"""It proves nothing, but some clients drop thinking that has no signature."""


def opening_block(part: Part) -> JsonObject:
    if part.kind is Kind.CALL:
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
    if part.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def whole_block(part: Part) -> JsonObject:
    if part.kind is Kind.CALL:
        return opening_block(part) | {"input": tool_input(part.text)}
    if part.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": part.text, "signature": SIGNATURE}
    return {"type": "text", "text": part.text}


def tool_input(arguments: str) -> JsonObject:
    """Return a call's input. It has to be an object, so anything else is kept inside one."""
    try:
        value = jsonio.loads_exact(arguments.strip() or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}
