"""What an exchange says of `--preserve-history`: the ids that were sent, or why none were."""

from typing import Any

from tokentape.engines.continuation import Miss
from tokentape.engines.images import added_in, unexpanded
from tokentape.engines.registry import engine_named
from tokentape.model.exchange import PRESERVE_NOTE, Exchange, TokenIds
from tokentape.model.jsonio import as_object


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
