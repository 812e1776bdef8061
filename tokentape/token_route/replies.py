"""From an engine's token response to the Chat response or stream that its Chat route would give."""

import time
from bisect import bisect_left, bisect_right
from contextlib import suppress
from itertools import accumulate

from tokentape.engines.base import Extras
from tokentape.engines.images import added_ranges
from tokentape.engines.reading import MISREAD
from tokentape.engines.token_calls import ABORT, EVIDENCE, Output, TokenCall, UnservableError, pack
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, without_nulls
from tokentape.model.names import new_id
from tokentape.protocols import sse
from tokentape.protocols.chat import ChatAssembler
from tokentape.protocols.choices import error_body, error_code
from tokentape.protocols.replies import PROMPT_LENGTH
from tokentape.token_route.experts import Routing
from tokentape.token_route.plans import Plan
from tokentape.token_route.requests import offered_tools
from tokentape.token_route.spelling import Pieces, Speller
from tokentape.tokenization.templates.response_parser import Part, ReplyParser, ResponseTemplate

# A call is given out whole. Until then an empty chunk shows the agent that the reply is alive.
_QUIET_TOKENS = 256
_OTHER_TOKENIZER = (
    "The engine spells its tokens otherwise than the tokenizer {!r}, so that is not its own. "
    "Pass the engine's with --tokenizer."
)


class _Choice:
    def __init__(self, index: int, output: Output, plan: Plan, pieces: Pieces) -> None:
        template = ResponseTemplate.of(plan.response_template)
        self.index, self.output = index, output
        self.speller = Speller(plan, pieces, template)
        self.parser = ReplyParser(template, plan.begun, offered_tools(plan.request))
        self.reasoning: list[str] = []
        self.calls = self.scored = self.spoke_at = 0
        self.is_finished = False
        self.form = b""
        """The event of a chunk, with a hole for its delta."""


class ChatReply:
    """Each choice's evidence is in the chunk that finishes it."""

    def __init__(
        self,
        plan: Plan,
        call: TokenCall,
        pieces: Pieces,
        extras: Extras | None,
        routing: Routing | None,
        *,
        holds_aborts: bool = False,
    ) -> None:
        """`extras` is None if the request asks for no evidence.

        With `holds_aborts`, an aborted choice stays open until `release`, so that it can go on.
        """
        self._holds_aborts = holds_aborts
        self._plan, self._request, self._call = plan, plan.request, call
        self._pieces, self._extras, self._routing = pieces, extras, routing
        self._choices = [_Choice(*numbered, plan, pieces) for numbered in enumerate(call.outputs)]
        self._envelope: JsonObject = {"id": new_id("chatcmpl"), "object": "chat.completion.chunk"}
        self._envelope |= {"created": int(time.time()), "model": plan.request.get("model")}
        self._wants_logprobs = plan.request.get("logprobs")
        self._reasoning_tokens = 0
        self._events = sse.Parser()
        self._has_begun = self.has_ended = False

    def whole(self, stream: bytes) -> tuple[int, JsonObject]:
        """Return the status and the response, given all the events that were made."""
        assembler = ChatAssembler(self._request)
        events = sse.Parser().feed(stream)
        chunks = [jsonio.loads(e.data) for e in events if e.data and e.data != sse.DONE]
        if not self.has_ended and not all(choice.is_finished for choice in self._choices):
            chunks = [_failure("The engine's answer holds no finished reply.")]
        if chunks and "choices" not in chunks[-1]:
            status = error_code(chunks[-1])
            return status if isinstance(status, int) and 400 <= status < 600 else 502, chunks[-1]
        for chunk in chunks:
            assembler.add(chunk)
        return 200, assembler.response() | {"usage": self._usage()}

    @property
    def pending_bytes(self) -> int:
        return self._events.pending_bytes

    @property
    def is_aborted(self) -> bool:
        """Whether it is held open after an abort."""
        outputs = self._call.outputs if self._holds_aborts and not self.has_ended else ()
        return any(output.finish_reason == ABORT for output in outputs)

    def spelled(self, index: int) -> int:
        return self._choices[index].speller.count

    def release(self) -> bytes:
        self._holds_aborts = False
        return self.advance()

    def feed(self, data: bytes) -> bytes:
        """Take bytes of the engine's stream, or none at its end. Return the Chat stream's."""
        if self._events.is_between_events and (only := sse.only_data(data)):
            return self.take(only)
        events = self._events.read(data)
        return b"".join([self.take(event.data) if event.data else event.raw for event in events])

    def take(self, data: bytes) -> bytes:
        """Take the data of one event."""
        if data != sse.DONE:
            return self.advance(data)
        if self.has_ended or self.is_aborted:
            return b""
        wants_usage = as_object(self._request.get("stream_options")).get("include_usage")
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return self._end(usage if wants_usage else None)

    def advance(self, data: bytes | None = None) -> bytes:
        """Return the events for what is new in the call's outputs, once it has read `data`."""
        if self.has_ended:
            return b""
        try:
            if data is not None:
                self._call.read(data)
            if self._call.error:
                return self._end(self._call.error)
            ready = b"" if self._has_begun else self._opening()
            for choice in self._choices:
                if not choice.is_finished:
                    ready += self._advance(choice)
        except UnservableError as cause:
            return self._end(_failure(str(cause)))
        except MISREAD as cause:
            return self._end(_failure(f"The answer on {self._call.path} is malformed: {cause!r}"))
        return ready

    def _end(self, last: JsonObject | None) -> bytes:
        self.has_ended = True
        return _events([last] if last else []) + sse.encode(sse.DONE)

    def _opening(self) -> bytes:
        self._has_begun = True
        chunks = [self._chunk(choice, {"role": "assistant"}) for choice in self._choices]
        for choice, chunk in zip(self._choices, chunks, strict=True):
            start, _, end = (
                _events([chunk]).replace(b"%", b"%%").rpartition(b'{"role":"assistant"}')
            )
            choice.form = start + b"%b" + end
        if self._request.get("return_token_ids"):
            chunks[0]["prompt_token_ids"] = self._call.prompt_ids
        if self._extras:
            chunks[0][PROMPT_LENGTH] = self._call.prompt_length
        return _events(chunks)

    def _advance(self, choice: _Choice) -> bytes:
        output, count = choice.output, len(choice.output.ids)
        if output.finish_reason:
            is_held = self._holds_aborts and output.finish_reason == ABORT
            return b"" if is_held else _events(self._finish(choice))
        if count <= choice.speller.count:
            return b""
        text = choice.speller.more(output.ids)
        deltas = self._deltas(choice, choice.parser.feed(text)) if text else []
        if not deltas and count - choice.spoke_at < _QUIET_TOKENS:
            return b""
        choice.spoke_at = count
        if len(deltas) == 1 and not self._wants_logprobs:
            return choice.form % jsonio.dumps(deltas[0])
        return _events([self._chunk(choice, delta) for delta in deltas or [{}]])

    def _finish(self, choice: _Choice) -> list[JsonObject]:
        output, choice.is_finished = choice.output, True
        if not self._pieces.agrees_with(output):
            raise UnservableError(_OTHER_TOKENIZER.format(self._plan.tokenizer))
        is_cut = output.finish_reason != "stop"
        parts = choice.parser.finish(*choice.speller.rest(output), is_cut=is_cut)
        chunks = [self._chunk(choice, delta) for delta in [*self._deltas(choice, parts), {}]]
        self._reasoning_tokens += self._tokens_of("".join(choice.reasoning), output.ids)
        finish = "tool_calls" if choice.calls and not is_cut else output.finish_reason
        last = chunks[-1]["choices"][0]
        last |= {"finish_reason": finish, self._call.stop_field: output.stop}
        if self._request.get("return_token_ids"):
            last["token_ids"] = output.ids
        if self._extras:
            last[EVIDENCE] = self._evidence(output, self._extras)
        return chunks

    def _deltas(self, choice: _Choice, parts: list[Part]) -> list[JsonObject]:
        deltas: list[JsonObject] = []
        for part in parts:
            if part[0] == "content":
                deltas.append({"content": part[1]})
            elif part[0] == "call":
                if not (choice.calls and self._request.get("parallel_tool_calls") is False):
                    call = {"index": choice.calls, "id": new_id("call"), "type": "function"}
                    deltas.append({"tool_calls": [call | {"function": part[1]._asdict()}]})
                    choice.calls += 1
            else:
                choice.reasoning.append(part[1])
                if self._request.get("include_reasoning") is not False:
                    deltas.append({self._call.reasoning_field: part[1]})
        return deltas

    def _chunk(self, choice: _Choice, delta: JsonObject) -> JsonObject:
        logprobs = self._new_logprobs(choice) if self._wants_logprobs else None
        own = {"index": choice.index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
        return self._envelope | {"choices": [own]}

    def _new_logprobs(self, choice: _Choice) -> JsonObject | None:
        def entry(logprob: float, token: int) -> JsonObject:
            piece = self._pieces[token]
            return {"token": self._pieces.text(token), "logprob": logprob, "bytes": list(piece)}

        output, count = choice.output, self._request.get("top_logprobs") or 0
        start, choice.scored = choice.scored, len(output.logprobs)
        entries = []
        for at in range(start, choice.scored):
            top = [entry(*pair) for pair in output.top_logprobs[at][:count]] if count else []
            entries.append(entry(output.logprobs[at], output.ids[at]) | {"top_logprobs": top})
        return {"content": entries} if entries else None

    def _evidence(self, output: Output, extras: Extras) -> JsonObject:
        served = self._call.prompt_ids
        evidence = {
            "prompt_ids": None if served is None else pack(served),
            "ids": output.ids,
            "scored_ids": output.scored_ids,
            "logprobs": output.logprobs,
            "weight_versions": output.weight_versions,
            "sampling_mask": output.sampling_mask or None,
            "defaults": self._call.applied or None,
            "seams": output.seams or None,
            "gave_up": output.gave_up,
        }
        if self._plan.images and served is not None:
            evidence["added"] = added_ranges(self._plan.prompt, served)
        if count := extras.top_logprobs:
            evidence["top_logprobs"] = [row[:count] for row in output.top_logprobs]
        if isinstance(output.stop, str):  # To find the tokens that spell it.
            evidence["pieces"] = list(map(self._pieces.text, output.ids))
        if self._routing:
            # The ids and logprobs are none the worse without them.
            with suppress(*MISREAD):
                evidence |= self._routing.evidence(self._call, output)
        return without_nulls(evidence)

    def _tokens_of(self, text: str, ids: list[int]) -> int:
        pieces, spelled = [self._pieces[token] for token in ids], jsonio.text_bytes(text)
        if not spelled:
            return 0
        start, ends = (
            max(b"".join(pieces).find(spelled[:64]), 0),
            list(accumulate(map(len, pieces))),
        )
        return min(bisect_left(ends, start + len(spelled)) + 1, len(ids)) - bisect_right(
            ends, start
        )

    def _usage(self) -> JsonObject:
        """The counts are the engine's, which shows whether any ids were lost on the way."""
        sampled = sum(len(output.ids) for output in self._call.outputs)
        usage: JsonObject = {
            "prompt_tokens": self._call.prompt_length,
            "completion_tokens": sampled,
        }
        usage |= without_nulls(self._call.usage)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        return usage | {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}


def _events(chunks: list[JsonObject]) -> bytes:
    return b"".join([sse.encode(jsonio.dumps(chunk)) for chunk in chunks])


def _failure(message: str) -> JsonObject:
    return error_body(502, "upstream_error", message)
