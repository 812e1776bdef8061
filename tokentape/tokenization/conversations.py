"""The conversation behind a record, for people and for programs that want text."""

from collections.abc import Mapping

from tokentape.model.exchange import Exchange, Protocol
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import text_of
from tokentape.model.record import Record
from tokentape.protocols.completions import prompts_of
from tokentape.tokenization.histories import Source
from tokentape.tokenization.outlines import generation_of


def describe_history(record: Record, exchanges: Mapping[str, Exchange]) -> JsonObject:
    """The last request holds the whole conversation, so that and its reply are the history."""
    last = record.generations[-1]
    exchange = exchanges[last.exchange_id]
    generation = generation_of(exchange, last.index)
    request = Source(exchange, generation).chat_request
    history = {
        "id": record.id,
        "trajectory_id": record.trajectory_id,
        "model": record.model,
        "protocol": exchange.protocol,
        "purpose": record.purpose,
        "exchange_ids": [placed.exchange_id for placed in record.generations],
        "split_reason": record.split_reason and record.split_reason.to_json(),
    }
    if exchange.protocol is Protocol.COMPLETIONS:
        prompt = prompts_of(request)[generation.prompt_index]
        return history | {"prompt": prompt, "completion": text_of(generation.message)}
    messages = [*objects(request.get("messages")), generation.message]
    return history | {"messages": messages, "tools": request.get("tools")}
