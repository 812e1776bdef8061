"""What an exchange says of `--preserve-history`: the ids that were sent, or why none were."""

from enum import StrEnum
from typing import Any

from tokentape.engines.images import added_in, unexpanded
from tokentape.engines.registry import engine_named
from tokentape.model.exchange import PRESERVE_NOTE, Exchange, TokenIds
from tokentape.model.jsonio import as_object


class Miss(StrEnum):
    FIRST_TURN = "first_turn"
    NO_MATCH = "no_match"
    AMBIGUOUS = "ambiguous"
    REPLY_EDITED = "reply_edited"
    UNFINISHED_TURN = "unfinished_turn"
    HISTORY_REMOVED = "history_removed"
    MEDIA = "media"
    UNSUPPORTED_REQUEST = "unsupported_request"
    CONTEXT_FULL = "context_full"
    REFUSED = "refused"
    ENGINE_UNSUPPORTED = "engine_unsupported"
    IDS_IGNORED = "ids_ignored"
    PROBE_FAILED = "probe_failed"
    NO_TOKENIZER = "no_tokenizer"
    TEMPLATE_MISMATCH = "template_mismatch"
    NO_SEAM = "no_seam"
    STORE_UNAVAILABLE = "store_unavailable"
    FAULT = "fault"


class MissError(Exception):
    def __init__(self, miss: Miss, detail: str = "") -> None:
        super().__init__(miss, detail)
        self.miss = miss
        self.detail = detail


def upstream_request(exchange: Exchange) -> Any:
    request = exchange.chat_request if exchange.translated else exchange.request
    if not isinstance(request, dict):
        return request
    request = request | exchange.overrides
    was_continued = "kept_tokens" in as_object(exchange.notes.get(PRESERVE_NOTE))
    if was_continued and (served := served_prompts(exchange)):
        sent = unexpanded(served[0], added_in(exchange))
        request |= engine_named(exchange.engine).prompt_fields(request, sent) or {}
    return request


def served_prompts(exchange: Exchange) -> list[TokenIds]:
    return [g.prompt_token_ids for g in exchange.generations if g.prompt_token_ids is not None]
