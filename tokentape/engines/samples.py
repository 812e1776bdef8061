"""A generation with its request, in the one form that all code above the protocols reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokentape.engines.base import Engine
from tokentape.engines.native import chat_usage, turns_before
from tokentape.engines.registry import engine_named
from tokentape.engines.sampling import IMAGE_SETTINGS
from tokentape.model.exchange import Exchange, Generation, Protocol
from tokentape.model.images import Medium, media_of
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects
from tokentape.model.messages import continued
from tokentape.protocols.completions import prompts_of
from tokentape.protocols.responses import convertible

COUNTS = ("prompt_tokens", "completion_tokens")


class Sample(NamedTuple):
    exchange: Exchange
    generation: Generation

    @classmethod
    def of(cls, exchange: Exchange, index: int) -> "Sample":
        return cls(exchange, next(g for g in exchange.generations if g.index == index))

    @property
    def record_id(self) -> str:
        """The id of the record whose first generation of its own this is."""
        return f"rec_{self.exchange.id.removeprefix('ex_')}_{self.generation.index}"

    @property
    def engine(self) -> Engine:
        return engine_named(self.exchange.engine)

    @property
    def is_raw(self) -> bool:
        """Whether the prompt was text or ids, to which no template was applied."""
        return self.exchange.protocol is Protocol.COMPLETIONS

    @property
    def raw_prompt(self) -> Any:
        return prompts_of(self.exchange.chat_request)[self.generation.prompt_index]

    @property
    def is_chained(self) -> bool:
        """Whether its call's generations follow one another, where choices stand side by side."""
        return self.exchange.protocol is Protocol.RESPONSES

    @property
    def was_served_as_chat(self) -> bool:
        return self.exchange.protocol is Protocol.CHAT or self.exchange.translated

    @property
    def has_chat_form(self) -> bool:
        """Whether `chat_request` and the reply leave nothing out, as they do a hosted tool."""
        if self.was_served_as_chat:
            return True
        output = objects(as_object(self.exchange.response).get("output"))
        return self.exchange.chat_body is not None and convertible(output) == output

    @property
    def chat_request(self) -> JsonObject:
        """The request as this generation saw it: after any turns that the server took itself."""
        request = self.exchange.chat_request
        turns = turns_before(self.exchange, self.generation)
        return (
            request | {"messages": objects(request.get("messages")) + turns} if turns else request
        )

    @property
    def messages(self) -> list[Any]:
        """What was asked, unchecked. A raw prompt stands as one message."""
        if self.is_raw:
            return [{"role": "prompt", "content": str(self.raw_prompt)}]
        messages = self.chat_request.get("messages")
        return messages if isinstance(messages, list) else []

    @property
    def media(self) -> list[Medium]:
        """What the model read beside the prompt's ids."""
        if self.is_raw:
            return []
        return media_in(self.chat_request, self.exchange.sampling)

    @property
    def reply(self) -> JsonObject:
        return {"role": "assistant"} | self.generation.message

    @property
    def is_prefilled(self) -> bool:
        """Whether the reply goes on from the request's last message, in the same turn."""
        return bool(self.exchange.chat_request.get("continue_final_message"))

    @property
    def message_index(self) -> int:
        """Where the reply stands in its conversation."""
        return len(self.messages) - self.is_prefilled

    @property
    def conversation(self) -> list[JsonObject]:
        """The messages and the reply. A prefill and its reply are one message."""
        asked, reply = objects(self.messages), self.reply
        if asked and self.is_prefilled:
            reply = continued(asked.pop(), reply)
        return [*asked, reply]

    @property
    def usage(self) -> dict[str, int]:
        """Those of `COUNTS` that the agent was told. Several generations have none of their own."""
        usage = _usage_of(self.exchange) if len(self.exchange.generations) == 1 else {}
        return fields_set(usage, *COUNTS)

    @property
    def counts(self) -> dict[str, int]:
        """As `usage`, but ids are counted where there are any."""
        lists = zip(
            COUNTS, (self.generation.prompt_token_ids, self.generation.token_ids), strict=True
        )
        counted = {name: len(ids) for name, ids in lists if ids is not None}
        return counted if len(counted) == len(COUNTS) else self.usage | counted

    @property
    def most_tokens(self) -> int | None:
        """How long the prompt and the reply are together, or else the whole call."""
        prompt, output = self.generation.prompt_token_ids, self.generation.token_ids
        if prompt is not None and output is not None:
            return len(prompt) + len(output)
        # Some servers count reasoning only in the total.
        usage = _usage_of(self.exchange)
        counts = fields_set(usage, *COUNTS).values()
        return usage.get("total_tokens", sum(counts) if len(counts) == len(COUNTS) else None)


def media_in(request: JsonObject, sampling: JsonObject) -> list[Medium]:
    """Two turns saw the same only if these are equal."""
    settings = fields_set(sampling, *IMAGE_SETTINGS)
    return media_of(request.get("messages") or request.get("input"), settings)


def _usage_of(exchange: Exchange) -> dict[str, int]:
    usage = as_object(as_object(exchange.response).get("usage"))
    if exchange.protocol not in (Protocol.CHAT, Protocol.COMPLETIONS):
        usage = usage | chat_usage(usage)
    return {name: n for name, n in usage.items() if type(n) is int and 0 <= n < 1 << 31}


def samples_of(exchange: Exchange) -> Iterator[Sample]:
    """A call that got no reply has an empty one, so that its request has a place."""
    for generation in sorted(exchange.generations, key=lambda g: g.index) or [Generation()]:
        yield Sample(exchange, generation)
