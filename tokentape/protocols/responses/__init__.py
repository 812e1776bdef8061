"""OpenAI Responses."""

from dataclasses import replace

from tokentape.model.exchange import Protocol
from tokentape.protocols.base import Wire
from tokentape.protocols.choices import error_body
from tokentape.protocols.responses.assembler import ResponsesAssembler
from tokentape.protocols.responses.compaction import CompactTranslation, translation
from tokentape.protocols.responses.items import chat_messages, convertible, reply_message
from tokentape.protocols.responses.request import groupable_messages, to_chat

__all__ = ["COMPACT", "RESPONSES", "chat_messages", "convertible", "reply_message", "to_chat"]

RESPONSES = Wire(
    Protocol.RESPONSES,
    "/responses",
    ResponsesAssembler,
    error_body,
    translation,
    groupable_messages,
    output_limit="max_output_tokens",
    count_path="/responses/input_tokens",
    count_object="response.input_tokens",
)
COMPACT = replace(RESPONSES, path="/responses/compact", translate=CompactTranslation)
