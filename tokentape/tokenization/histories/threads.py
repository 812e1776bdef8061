"""All the histories of a trajectory, also those of generations that lack ids.

Ids decide wherever they exist. Without them, a generation continues the one whose request and reply
begin its own request.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokentape.model import jsonio
from tokentape.model.exchange import EvidenceProblem, Exchange, Protocol
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import reasoning_of, text_of
from tokentape.model.record import RecordGeneration
from tokentape.protocols.completions import prompts_of
from tokentape.tokenization.histories.tree import (
    History,
    Sample,
    arrange,
    exact_turns,
    generations_in_order,
)

_MISSING = (EvidenceProblem.TOKEN_IDS_MISSING, EvidenceProblem.PROMPT_IDS_MISSING)
_SETTINGS = ("tools", "chat_template", "chat_template_kwargs", "reasoning_effort")


@dataclass(slots=True, eq=False)
class Thread:
    """The generations of one record. It shares those before `first_own` with an earlier one."""

    sources: list[Sample]
    first_own: int = 0
    history: History | None = None
    """The part that has exact ids: all of it, its beginning or nothing."""

    @property
    def id(self) -> str:
        return self.sources[self.first_own].record_id

    @property
    def is_exact(self) -> bool:
        return self.history is not None and len(self.history.turns) == len(self.sources)

    def marked(self, generations: list[RecordGeneration]) -> list[RecordGeneration]:
        """Return the generations, trained but for those that an earlier record holds."""
        shared = {(exchange.id, g.index) for exchange, g in self.sources[: self.first_own]}
        return [replace(g, trained=(g.exchange_id, g.index) not in shared) for g in generations]


def threads_of(
    exchanges: Sequence[Exchange], histories: list[History] | None = None
) -> list[Thread]:
    """Return the threads in the order of their records. No tokenizer is needed."""
    histories = arrange(exact_turns(exchanges)) if histories is None else histories
    threads = [Thread([turn.source for turn in h.turns], h.first_own, h) for h in histories]
    sources = generations_in_order(exchanges)
    if not any(map(_lacks_ids, sources)):
        return threads
    homes = {source: thread for thread in threads for source in thread.sources[thread.first_own :]}
    earlier: list[tuple[Sample, _Transcript]] = []
    for source in (source for source in sources if source in homes or _lacks_ids(source)):
        transcript = _Transcript.of(source)
        if source not in homes:
            parents = [pair for pair in earlier if _continues(source, transcript, *pair)]
            # The longest, and of equals the first that nothing continues yet.
            parent, _ = max(
                parents,
                key=lambda pair: (len(pair[1].whole), homes[pair[0]].sources[-1] == pair[0]),
                default=(None, None),
            )
            before = homes[parent].sources if parent else []
            if parent and before[-1] == parent:
                homes[source] = homes[parent]
            else:
                shared = before[: before.index(parent) + 1] if parent else []
                homes[source] = Thread(shared, len(shared))
                threads.append(homes[source])
            homes[source].sources.append(source)
        earlier.append((source, transcript))
    order = {source: position for position, source in enumerate(sources)}
    return sorted(threads, key=lambda thread: order[thread.sources[thread.first_own]])


@dataclass(frozen=True, slots=True)
class _Transcript:
    settings: Any
    asked: Sequence[Any]
    whole: Sequence[Any]

    @classmethod
    def of(cls, source: Sample) -> "_Transcript":
        exchange, generation = source
        request = source.chat_request
        if exchange.protocol is Protocol.COMPLETIONS:
            prompt = prompts_of(request)[generation.prompt_index]
            if not isinstance(prompt, str):
                return cls(object(), "", "")
            return cls(exchange.model, prompt, prompt + text_of(generation.message))
        asked = [_normalized(message) for message in objects(request.get("messages"))]
        settings = (exchange.model, jsonio.dumps([request.get(name) or None for name in _SETTINGS]))
        return cls(settings, asked, [*asked, _normalized(generation.message)])


def _lacks_ids(source: Sample) -> bool:
    """Ids that are malformed or in conflict are not replaced by a guess."""
    generation = source.generation
    return not generation.has_exact_ids and generation.evidence_problem in (*_MISSING, None)


def _continues(source: Sample, new: _Transcript, parent: Sample, old: _Transcript) -> bool:
    if new.settings != old.settings or new.asked[: len(old.whole)] != old.whole:
        return False
    served, before = source.generation.prompt_token_ids, parent.generation
    if served is None or before.prompt_token_ids is None:
        return source.exchange is not parent.exchange
    known = [ids for ids in (before.prompt_token_ids, before.token_ids) if ids is not None]
    return np.array_equal(served[: sum(map(len, known))], np.concatenate(known))


def _normalized(message: JsonObject) -> Any:
    calls = [(call.get("id"), call.get("function")) for call in objects(message.get("tool_calls"))]
    named = (message.get("name"), message.get("tool_call_id"), message.get("refusal"))
    return message.get("role", "assistant"), text_of(message), reasoning_of(message), calls, named
