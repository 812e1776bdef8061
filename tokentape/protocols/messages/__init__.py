"""Anthropic Messages."""

from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject
from tokentape.protocols.base import Previous, Wire
from tokentape.protocols.messages.assembler import MessagesAssembler
from tokentape.protocols.messages.request import groupable_messages, to_chat
from tokentape.protocols.messages.translation import MessagesTranslation, error_body

__all__ = ["MESSAGES", "to_chat"]


def _assembler(_request: JsonObject) -> MessagesAssembler:
    return MessagesAssembler()


def _translation(request: JsonObject, _previous: Previous | None) -> MessagesTranslation:
    return MessagesTranslation(request)


MESSAGES = Wire(
    Protocol.MESSAGES,
    "/messages",
    _assembler,
    error_body,
    _translation,
    groupable_messages,
    count_path="/messages/count_tokens",
)
