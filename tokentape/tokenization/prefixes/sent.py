"""What went upstream, with the prompt ids that are stored only as evidence."""

from typing import Any

from tokentape.engines.registry import ENGINES
from tokentape.model.exchange import Exchange, TokenIds
from tokentape.model.jsonio import as_object
from tokentape.tokenization.prefixes.misses import NOTE


def upstream_request(exchange: Exchange) -> Any:
    request = exchange.chat_request if exchange.translated else exchange.request
    if not isinstance(request, dict):
        return request
    request = request | exchange.overrides
    was_continued = "kept_tokens" in as_object(exchange.notes.get(NOTE))
    if was_continued and (served := served_prompts(exchange)):
        request |= ENGINES[str(exchange.engine)]().prompt_fields(request, served[0]) or {}
    return request


def served_prompts(exchange: Exchange) -> list[TokenIds]:
    return [g.prompt_token_ids for g in exchange.generations if g.prompt_token_ids is not None]
