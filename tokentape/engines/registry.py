"""The known engines, by the name that each gives as `owned_by` in `/v1/models`."""

from collections.abc import Container

from tokentape.engines.base import Engine, Fetch
from tokentape.engines.sglang import Sglang
from tokentape.engines.tinker import Tinker, is_checkpoint
from tokentape.engines.vllm import Vllm
from tokentape.model.jsonio import JsonObject

ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (Vllm, Sglang, Tinker, Engine)
}


def detect(cards: list[JsonObject]) -> type[Engine]:
    # Tinker lists its models only to its SDK. Whatever lists them here stands in front of it.
    owners = (str(card.get("owned_by")) for card in cards if card.get("owned_by") != Tinker.name)
    return next((ENGINES[owner] for owner in owners if owner in ENGINES), Engine)


async def detect_by_routes(fetch: Fetch) -> type[Engine]:
    """For a server whose list of models names no engine."""
    for engine in ENGINES.values():
        if await engine.is_behind(fetch):
            return engine
    return Engine


def engine_named(name: str | None, *, by_tokens: bool = False) -> Engine:
    return ENGINES.get(str(name), Engine)(by_tokens=by_tokens)


def author_of(response: JsonObject) -> Engine:
    return next((engine for engine in ENGINES.values() if engine.wrote(response)), Engine)()


def is_listed(model: object, names: Container[object]) -> bool:
    """Every adapter is asked, since a router can hide which engine this is."""
    is_named = any(engine.listed_name(model) in names for engine in ENGINES.values())
    return is_named or is_checkpoint(model)
