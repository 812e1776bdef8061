"""ART's `Trajectory`, which holds calls and derives its own tokens from their ids.

Every call is written as Chat or Completions, since stock engines give ids nowhere else.
"""

from tokentape.engines.samples import Sample
from tokentape.formats.openai_chat import plain_messages, reply_of
from tokentape.formats.selection import Material
from tokentape.model import clock, jsonio
from tokentape.model.exchange import Exchange, Generation
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import text_of


def art_rows(given: Material) -> list[JsonObject]:
    source, models, trained = given.source, [], set()
    for record in given.records:
        models.append(record.model)
        trained |= {(g.exchange_id, g.index) for g in record.generations if g.trained}
    if not models:
        return []
    calls: dict[str, list[JsonObject]] = {"chat_completions": [], "completions": []}
    for exchange in source.exchanges.values():
        if generations := [g for g in exchange.generations if (exchange.id, g.index) in trained]:
            first = Sample(exchange, generations[0])
            kind = "completions" if first.is_raw else "chat_completions"
            for choices in [[g] for g in generations] if first.is_chained else [generations]:
                calls[kind].append(_call(exchange, choices))
    info = source.trajectory
    metadata = {
        key: jsonio.dumps_strict(value).decode() if isinstance(value, dict | list) else value
        for key, value in info.metadata.items()
    }
    labels = {"model": models[0], "metrics": info.metrics, "metadata": metadata}
    return [labels | {"exchanges": calls}]


def _call(exchange: Exchange, generations: list[Generation]) -> JsonObject:
    first = Sample(exchange, generations[0])
    is_chat, request = not first.is_raw, first.chat_request
    request = request | exchange.sampling | {"model": exchange.model}
    if is_chat:
        # To ART, a reply that comes back with a null field more begins another history.
        request["messages"] = plain_messages(request)
    return {
        "request": {k: v for k, v in request.items() if k not in ("stream", "stream_options")},
        "response": {
            "id": exchange.response_id or exchange.id,
            "object": "chat.completion" if is_chat else "text_completion",
            "created": exchange.started_at // clock.SECOND,
            "model": exchange.model or "",
            "choices": [_choice(generation, is_chat=is_chat) for generation in generations],
        },
        "start_time": clock.to_iso(exchange.started_at),
        "end_time": clock.to_iso(exchange.ended_at),
    }


def _choice(generation: Generation, *, is_chat: bool) -> JsonObject:
    assert generation.token_ids is not None and generation.logprobs is not None
    tokens = [f"token_id:{token}" for token in generation.token_ids.tolist()]
    # The SDK's types know no other reasons.
    known = ("length", "content_filter", *(("tool_calls",) if is_chat else ()))
    other = "length" if generation.is_cut_short else "stop"
    choice = {
        "index": generation.index,
        "finish_reason": generation.finish_reason if generation.finish_reason in known else other,
        "stop_reason": generation.stop_reason,
        "prompt_token_ids": generation.prompt_token_ids,
        "token_ids": generation.token_ids,
    }
    if not is_chat:
        logprobs = {"tokens": tokens, "token_logprobs": generation.logprobs}
        return choice | {"text": text_of(generation.message), "logprobs": logprobs}
    entries = [
        {"token": token, "logprob": logprob, "top_logprobs": []}
        for token, logprob in zip(tokens, generation.logprobs.tolist(), strict=True)
    ]
    return choice | {"message": reply_of(generation), "logprobs": {"content": entries}}
