"""Anthropic Messages."""

from tokentape.model.exchange import Protocol
from tokentape.protocols.base import Wire
from tokentape.protocols.messages.assembler import MessagesAssembler
from tokentape.protocols.messages.request import groupable_messages, to_chat
from tokentape.protocols.messages.translation import MessagesTranslation, error_body

__all__ = ["MESSAGES", "to_chat"]

MESSAGES = Wire(
    Protocol.MESSAGES,
    "/messages",
    lambda _request: MessagesAssembler(),
    error_body,
    lambda request, _previous: MessagesTranslation(request),
    groupable_messages,
    count_path="/messages/count_tokens",
)
