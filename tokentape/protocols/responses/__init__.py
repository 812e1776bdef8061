"""OpenAI Responses."""

from tokentape.model.exchange import Protocol
from tokentape.protocols.base import Wire
from tokentape.protocols.choices import error_body
from tokentape.protocols.responses.assembler import ResponsesAssembler
from tokentape.protocols.responses.items import chat_messages, convertible, reply_message
from tokentape.protocols.responses.request import groupable_messages, to_chat
from tokentape.protocols.responses.translation import ResponsesTranslation

__all__ = ["RESPONSES", "chat_messages", "convertible", "reply_message", "to_chat"]

RESPONSES = Wire(
    Protocol.RESPONSES,
    "/responses",
    ResponsesAssembler,
    error_body,
    ResponsesTranslation,
    groupable_messages,
    output_limit="max_output_tokens",
    count_path="/responses/input_tokens",
    count_object="response.input_tokens",
)
