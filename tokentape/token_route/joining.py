"""One choice of a reply, joined from the parts that an engine sampled between aborts. No I/O."""

import hashlib
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tokentape.engines.reading import MISREAD
from tokentape.engines.token_calls import ABORT, Order, Output, TokenCall
from tokentape.model import jsonio
from tokentape.model.exchange import Experts
from tokentape.model.jsonio import JsonObject
from tokentape.token_route.experts import Routing

_PER_TOKEN = ("ids", "logprobs", "scored_ids", "top_logprobs", "sampling_mask")
# An engine refuses a request id that it still holds, and each choice goes on alone.
_NOT_REPEATED = ("n", "max_completion_tokens", "rid", "request_id")
_NO_SEED = (None, -1)


class JoinedChoice:
    """The first part is in `output` already, and the later ones are added to it."""

    def __init__(self, first: TokenCall, index: int, routing: Routing | None) -> None:
        self.index, self.output = index, first.outputs[index]
        self._first, self._order, self._routing = first, first.order, routing
        self._stops = [jsonio.text_bytes(stop) for stop in first.order.request.get("stop") or ()]
        self._starts = dict.fromkeys(_PER_TOKEN, 0)
        """Where the present part begins in each list. One that is short stays short, and shows."""
        self._spans: list[JsonObject] = []
        self._experts: list[Experts] | None = [] if routing else None

    def begin_part(self) -> Order:
        """Return the order that goes on from the ids so far."""
        output, order, count = self.output, self._order, len(self.output.ids)
        output.finish_reason = output.stop = None
        self._starts = {name: len(getattr(output, name)) for name in _PER_TOKEN}
        # The engine looks for stop strings only in what it samples, so we look across the seam.
        limit = 1 if self._has_begun_a_stop() else self._first.limit - count
        request = order.request | dict.fromkeys(_NOT_REPEATED) | {"max_tokens": limit}
        if least := request.get("min_tokens"):
            request["min_tokens"] = min(max(least - count, 0), limit)
        if (seed := request.get("seed")) not in _NO_SEED and (count or self.index):
            # Under the same seed, the draws after the seam would repeat those at the beginning.
            key = f"{seed} {self.index} {count}".encode()
            request["seed"] = int.from_bytes(hashlib.blake2b(key, digest_size=3).digest())
        prompt = np.concatenate([order.prompt, np.array(output.ids, np.int32)])
        length = self._first.prompt_length + count
        routed = length - 1 if count and self._routing else order.experts_from
        return replace(order, request=request, prompt=prompt, experts_from=routed)

    def take(self, part: Output) -> None:
        """Add what is new in the present part."""
        for name, start in self._starts.items():
            joined = getattr(self.output, name)
            joined += getattr(part, name)[len(joined) - start :]

    def end_part(self, call: TokenCall, spans: list[JsonObject] | None, spelled: int) -> None:
        """Take a call that has ended. If the reply is not over, it is left aborted or unfinished.

        `spans` are the part's weight versions. The agent may have seen the first `spelled` ids.
        """
        output, start = self.output, self._starts["ids"]
        part = output if call is self._first else call.outputs[0]
        self._add_experts(call, part)
        if part is not output:
            self.take(part)
            output.finish_reason, output.stop = part.finish_reason, part.stop
            output.text = output.text if start else part.text
            self._count(call.usage.get("completion_tokens", len(part.ids)))
        is_one_step = output.finish_reason == "length" and call.limit == len(part.ids) == 1
        if output.finish_reason == ABORT or is_one_step:
            if self._end_at_a_stop(max(start, spelled)):
                output.finish_reason = "stop"
            elif len(output.ids) >= self._first.limit:
                output.finish_reason = "length"
            elif is_one_step:
                output.finish_reason = None
        self._add_spans(spans or [{"version": None, "start": 0}], start)
        output.weight_versions = self._spans or None
        output.routed_experts = None
        if self._experts and output.finish_reason not in (None, ABORT):
            count = (
                self._first.prompt_length + len(output.ids) - 1 - (self._order.experts_from or 0)
            )
            with suppress(ValueError):
                output.routed_experts = np.concatenate(self._experts)[:count]

    def _add_experts(self, call: TokenCall, part: Output) -> None:
        """Each part keeps the routing that sampled it. Other weights' is no stand-in for that."""
        if self._routing and self._experts is not None and part.ids:
            try:
                self._experts.append(self._routing.rows(call, part))
            except MISREAD:
                self._experts = None

    def _add_spans(self, spans: list[JsonObject], start: int) -> None:
        count = len(self.output.ids)
        for span in spans:
            begins = None if span.get("start") is None else start + span["start"]
            ends = None if span.get("end") is None else min(start + span["end"], count)
            if (start if begins is None else begins) >= count:
                break
            if self._spans and self._spans[-1]["version"] == span.get("version"):
                self._spans[-1]["end"] = ends
            else:
                self._spans.append({"version": span.get("version"), "start": begins, "end": ends})
        if self._spans:
            self._spans[-1]["end"] = count

    def _count(self, tokens: int) -> None:
        """The engine's own counts are added up, so that they still show any ids that were lost."""
        if "completion_tokens" in self._first.usage:
            self._first.usage["completion_tokens"] += tokens

    def _end_at_a_stop(self, start: int) -> bool:
        """An abort or a limit outranks a stop in the same step, so the engine may not say it."""
        output, least = self.output, self._order.request.get("min_tokens") or 0
        count, output.stop = self._first.first_stop(output.ids, max(start, least)) or (0, None)
        if count:
            self._count(-(extra := len(output.ids) - count))
            for name in _PER_TOKEN if extra else ():
                del getattr(output, name)[-extra:]
        return bool(count)

    def _has_begun_a_stop(self) -> bool:
        for stop in self._stops:
            tail = self._tail(len(stop) - 1)
            if any(stop.startswith(tail[at:]) for at in range(len(tail))):
                return True
        return False

    def _tail(self, size: int) -> bytes:
        """Return the reply's last `size` bytes."""
        ids = self.output.ids[max(len(self.output.ids) - size, 0) :]
        return b"".join(map(self._order.pieces.__getitem__, ids))[-size:]
