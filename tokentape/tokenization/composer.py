"""Records that no engine served whole: only what is missing is rendered.

Whatever ids and logprobs a generation has are kept. A token that we encoded ourselves is never
EXACT or SAMPLED.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokentape.engines.samples import Sample
from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import Generation, Logprobs, TokenIds, are_known
from tokentape.model.images import media_of
from tokentape.model.jsonio import JsonObject, text_bytes
from tokentape.model.messages import text_of
from tokentape.model.names import new_id
from tokentape.model.record import Record, TokenFlag
from tokentape.tokenization.attribution.alignment import Splice
from tokentape.tokenization.attribution.attributor import moment_of
from tokentape.tokenization.attribution.labels import TokenLabels
from tokentape.tokenization.completeness import (
    as_templates_take,
    check_stops,
    render_whole,
    with_known_roles,
    with_last_stop,
)
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.outlines import place, sampled_logprobs
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.patches import history_arguments, preserves
from tokentape.tokenization.templates.renderer import Rendering
from tokentape.tokenization.templates.turns import AssistantTurn
from tokentape.tokenization.templates.vocabulary import Tokens, Vocabulary

_SAMPLED = (TokenFlag.EXACT | TokenFlag.SAMPLED).value
_LONGEST_OPENING = 8


class _Setup:
    """How a whole history is rendered where no engine does it."""

    def __init__(
        self,
        request: JsonObject,
        samples: Mapping[int, Sample],
        tokenizers: Tokenizers,
        model: str | None,
    ) -> None:
        exchanges = [samples[index].exchange for index in sorted(samples)]
        self.chat_model = _find(tokenizers, model, list(samples.values()))
        self.request = request = tokenizers.applied_to(request) | {"add_generation_prompt": False}
        if samples:
            numbered = enumerate(request["messages"])
            request["messages"] = [_with_refusal(m) if at in samples else m for at, m in numbered]
        self._renderer = self.chat_model.renderer_for(
            exchanges[-1].engine if exchanges else None, request, preserving=not tokenizers.stock
        )
        self.template = self._renderer.chat_format.source
        defaults = tokenizers.chat_template_kwargs or {}
        given = defaults | request["chat_template_kwargs"]
        keeps = self.chat_model.keeps_history
        history = {} if tokenizers.stock else history_arguments(given, keeps)
        self.keeps_history, self._defaults = preserves(history or given), history | defaults
        self._now = moment_of(exchanges[0]) if exchanges else datetime.now()

    def render(self, messages: list[JsonObject], *, only_text: bool = False) -> Rendering:
        return self._renderer.render(
            self.request | {"messages": messages, "continue_final_message": False},
            defaults=self._defaults,
            now=self._now,
            check=not only_text,
            labels=not only_text,
        )


def whole_text(request: JsonObject, last: Sample, tokenizers: Tokenizers) -> str:
    """Return the text that `tokenize_messages` tries first under `whole`, with nothing proved."""
    # Every reply is spelled as if it were trained, so that a longer history begins the same.
    replies = (at for at, m in enumerate(request["messages"]) if m.get("role") == "assistant")
    setup = _Setup(request, dict.fromkeys(replies, last), tokenizers, last.exchange.model)
    messages, _ = with_known_roles(setup.request["messages"], {}, setup.template)
    return setup.render(as_templates_take(messages), only_text=True).text


def tokenize_messages(
    request: JsonObject,
    samples: Mapping[int, Sample],
    tokenizers: Tokenizers,
    *,
    model: str | None,
    edited: bool = False,
    whole: bool = False,
) -> Record:
    """Tokenize a Chat request whose messages are a whole history, its last reply included.

    `samples` has the generation behind each assistant message that still is one's reply. With
    `whole`, raise AttributionError unless all of the request is there, and each reply's stop token.
    """
    if media_of(request.get("messages")):
        detail = "Only an engine can say which tokens stand for an image."
        raise AttributionError(AttributionFailure.UNSUPPORTED_CONTENT, detail)
    setup = _Setup(request, samples, tokenizers, model)
    chat_model, render, is_plain = setup.chat_model, setup.render, not samples and not edited
    messages = setup.request["messages"]
    if whole:
        messages, samples = with_known_roles(messages, samples, setup.template)
        # A stock template may drop the reasoning of replies that this record does not train.
        reasoned = samples if tokenizers.stock else range(len(messages))
        messages, rendering = render_whole(
            render,
            messages,
            setup.request.get("tools"),
            samples,
            reasoned if setup.keeps_history else (),
        )
    else:
        rendering = render(messages)
    final = samples.get(len(messages) - 1)
    if final and final.generation.token_ids is None and not final.generation.is_cut_short:
        rendering = with_last_stop(rendering, render, messages)
    encoder = Encoder(rendering, chat_model.vocabulary, {})
    composer = _Composer(encoder, edited)
    splices, end = [], len(rendering.text)
    for turn in rendering.turns:
        is_last = turn.message == len(messages) - 1
        end = turn.end if is_last else end
        if (sample := samples.get(turn.message)) is None:
            continue
        encoder.add(encoder.peek_whole(turn.header_end))
        if sample.is_prefilled:
            turn = _after_prefill(turn, messages[turn.message], sample, rendering.text)
        if splice := composer.add_turn(turn, sample):
            splices.append(splice)
        if is_last and (splice or sample.generation.is_cut_short):
            end = encoder.cursor
    encoder.add(encoder.peek(max(end, encoder.cursor)))
    record, labels = composer.record(model), TokenLabels(encoder, splices, samples)
    record.flags |= labels.flags(with_content=is_plain)
    if whole:
        check_stops(record, messages, samples, chat_model.vocabulary)
    if is_plain:
        labels.check()
        record.spans = labels.spans(lambda *_: None)
        record.content_attribution_complete, record.attribution_failure = True, None
    return record


def tokenize_text(
    parts: Sequence[str | Sequence[int] | Sample],
    tokenizers: Tokenizers,
    *,
    model: str | None,
    edited: bool = False,
) -> Record:
    """Tokenize a Completions history: prompt text, prompt ids and generations, in order."""
    samples = [part for part in parts if isinstance(part, Sample)]
    vocabulary = _find(tokenizers, model, samples).vocabulary
    encoder = Encoder(Rendering("", [], [], frozenset(), escapes_bodies=False), vocabulary, {})
    composer = _Composer(encoder, edited)
    if parts and isinstance(parts[0], str):
        encoder.splice(np.array(vocabulary.leading_ids, np.int32), 0)
    for part in parts:
        if isinstance(part, Sample):
            composer.add_text(part)
        else:
            encoder.splice(
                encoder.encode(part).ids if isinstance(part, str) else np.array(part, np.int32), 0
            )
    record = composer.record(model)
    record.attribution_failure = AttributionFailure.RAW_COMPLETIONS
    return record


def _with_refusal(reply: JsonObject) -> JsonObject:
    """Templates print a refusal only in place of content, and the model wrote both.

    Unlike in `as_one_text`, nothing stands between them: `recover` looks for the sampled bytes.
    """
    has_both = reply.get("content") and isinstance(reply.get("refusal"), str)
    return reply | {"content": text_of(reply) + reply["refusal"]} if has_both else reply


def _after_prefill(
    turn: AssistantTurn, message: JsonObject, sample: Sample, text: str
) -> AssistantTurn:
    """The words that a caller put into the model's mouth are prompt, not output."""
    given = text_of(message).removesuffix(text_of(sample.generation.message))
    if not given or (at := text.find(given, turn.start, turn.body_end)) < 0:
        return turn
    return replace(turn, header_end=at + len(given), start=at + len(given), prefill="")


def _role_tag_at(prompt: TokenIds, vocabulary: Vocabulary) -> int | None:
    """Return the place of the generation prompt's last added token, think tags aside."""
    for at in reversed(range(len(prompt))[-_LONGEST_OPENING:]):
        if (tag := vocabulary.added_text(int(prompt[at]))) and "think" not in tag:
            return at
    return None


def _find(tokenizers: Tokenizers, model: str | None, samples: list[Sample]) -> ChatModel:
    """A served name is not taken for a hub id, but the name given with a plain list is."""
    return tokenizers.find(model, samples[-1].exchange.base_model if samples else model)


class _Composer:
    """Puts generations in an encoder, and keeps track of what is evidence."""

    def __init__(self, encoder: Encoder, edited: bool) -> None:
        self._encoder = encoder
        self._edited = edited
        self._exact = 0
        """How many of the first ids an engine has served."""
        self._placed: list[tuple[int, int, Sample]] = []
        self._recovered: list[tuple[int, Logprobs]] = []

    def add_turn(self, turn: AssistantTurn, sample: Sample) -> Splice | None:
        encoder, generation = self._encoder, sample.generation
        if generation.token_ids is not None:
            encoder.splice(encoder.opening(turn), turn.start)
            if not sample.is_prefilled:
                self._take_thinking_mode(generation.prompt_token_ids)
            start = self._open(generation)
            last = encoder.vocabulary.added_text(int(generation.token_ids[-1]))
            is_closed = last in encoder.rendering.terminators
            encoder.splice(generation.token_ids, turn.end if is_closed else turn.body_end)
            self._placed.append((start, encoder.length, sample))
            return Splice(start, encoder.length, turn.message, sample)
        end = turn.body_end if sample.generation.is_cut_short else turn.end
        self._add_header(turn, end)
        start = self._open(generation)
        text = encoder.rendering.text
        found = recover(generation, text[turn.start : end], encoder.encode)
        if found := found or recover(generation, text[turn.start : turn.body_end], encoder.encode):
            encoder.add(encoder.peek(turn.start + found.start))
            self._recovered.append((encoder.length, found.logprobs))
            edges = (np.full(len(found.ids), turn.start + at) for at in (found.start, found.end))
            encoder.add(Tokens(found.ids, *edges))
        encoder.add(encoder.peek(end))
        self._placed.append((start, encoder.length, sample))
        return None

    def add_text(self, sample: Sample) -> None:
        encoder, generation = self._encoder, sample.generation
        start, ids, text = self._open(generation), generation.token_ids, text_of(generation.message)
        if ids is None and (found := recover(generation, text, encoder.encode)):
            ids = found.ids
            self._recovered.append((start, found.logprobs))
        encoder.splice(encoder.encode(text).ids if ids is None else ids, 0)
        self._placed.append((start, encoder.length, sample))

    def record(self, model: str | None) -> Record:
        token_ids: TokenIds = self._encoder.tokens().ids
        flags = np.zeros(len(token_ids), np.uint8)
        flags[: self._exact] = TokenFlag.EXACT
        logprobs = sampled_logprobs(len(flags), [(at, s.generation) for at, _, s in self._placed])
        for start, values in self._recovered:
            logprobs[start : start + len(values)] = values
        for start, end, (_, generation) in self._placed:
            flags[start:end] |= TokenFlag.OUTPUT.value
            if generation.token_ids is not None:
                flags[start:end] |= _SAMPLED
                flags[end - generation.stop_tokens : end] |= TokenFlag.STOP.value
        failure = (
            AttributionFailure.EDITED if self._edited else AttributionFailure.TOKEN_IDS_MISSING
        )
        return Record(
            id=self._placed[0][2].record_id if self._placed else new_id("rec"),
            model=model,
            token_ids=token_ids,
            logprobs=logprobs,
            flags=flags,
            generations=[place(*s, start, end, trained=True) for start, end, s in self._placed],
            attribution_failure=failure,
            edited=self._edited,
        )

    def _add_header(self, turn: AssistantTurn, end: int) -> None:
        """The text is cut only as far as the generation prompt spells it the same way."""
        encoder, text, cut = self._encoder, self._encoder.rendering.text, turn.header_end
        if text.startswith(turn.prefill, cut, turn.start):
            cut += len(turn.prefill)
        encoder.add(encoder.peek(cut if text[cut : turn.start].strip() else turn.start))
        if encoder.cursor < turn.start:
            tokens = encoder.peek(end)
            encoder.add(tokens.part(slice(int((tokens.ends <= turn.start).sum()))))

    def _take_thinking_mode(self, served: TokenIds | None) -> None:
        """Sampled ids make sense only after the think tags with which their own prompt ended."""
        if served is None:
            return
        ours, vocabulary = self._encoder.tokens().ids, self._encoder.vocabulary
        kept, taken = (_role_tag_at(ids, vocabulary) for ids in (ours, served))
        if kept is None or taken is None or ours[kept] != served[taken]:
            return
        if any(vocabulary.added_text(int(n)) for n in (*ours[kept + 1 :], *served[taken + 1 :])):
            self._encoder.restart(np.concatenate([ours[:kept], served[taken:]]), kept)

    def _open(self, generation: Generation) -> int:
        """Let a served prompt win over our rendering, unless that was changed on purpose."""
        served = generation.prompt_token_ids
        if served is not None:
            shared = shared_prefix_length(self._encoder.tokens().ids, served)
            if not self._edited:
                self._encoder.restart(served, shared)
                self._placed = [item for item in self._placed if item[1] <= shared]
                self._recovered = [(at, v) for at, v in self._recovered if at + len(v) <= shared]
            if not self._edited or shared == len(served):
                self._exact = len(served)
        return self._encoder.length


class Recovered(NamedTuple):
    """Tokens for the characters `start:end` of a rendered turn."""

    start: int
    end: int
    ids: TokenIds
    logprobs: Logprobs


def recover(generation: Generation, turn: str, encode: Callable[[str], Tokens]) -> Recovered | None:
    """Return the scored tokens, if both their place in the turn and their ids can be proved."""
    logprobs = generation.logprobs
    pieces = [piece.encode("latin-1") for piece in generation.pieces or []]
    if logprobs is None or len(logprobs) != len(pieces) or _decoded(b"".join(pieces)) is None:
        return None
    said = text_of(_with_refusal(generation.message))
    for text in (turn, said, said.strip(), _between_blanks(pieces, said.strip())):
        run = _only_run(pieces, text_bytes(text))
        start = turn.find(text)
        if run and start >= 0 and start == turn.rfind(text):
            ids = _ids(pieces[run], text, encode)
            known = np.where(are_known(logprobs), logprobs, np.nan)
            return None if ids is None else Recovered(start, start + len(text), ids, known[run])
    return None


def _between_blanks(pieces: list[bytes], text: str) -> str:
    """Leave out a first or last token from which a parser or a template has trimmed white space."""
    joined, wanted = b"".join(pieces), text_bytes(text)
    if (start := joined.find(wanted)) < 0 or joined.strip() != wanted:
        return text
    edges = [
        at for at in accumulate(map(len, pieces), initial=0) if start <= at <= start + len(wanted)
    ]
    return (_decoded(joined[edges[0] : edges[-1]]) if edges else None) or text


def _only_run(pieces: list[bytes], wanted: bytes) -> slice | None:
    joined, offsets = b"".join(pieces), [0, *accumulate(map(len, pieces))]
    ends = {offset: count for count, offset in reversed(list(enumerate(offsets)))}
    runs = [
        slice(first, ends[offset + len(wanted)])
        for first, offset in enumerate(offsets[:-1])
        if pieces[first] and offset + len(wanted) in ends and joined.startswith(wanted, offset)
    ]
    return runs[0] if wanted and len(runs) == 1 else None


def _ids(pieces: list[bytes], text: str, encode: Callable[[str], Tokens]) -> TokenIds | None:
    whole = encode(text)
    # A piece may split a character, so what is compared is the character in which each one ends.
    characters = (sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces)
    if whole.ends.tolist() == list(accumulate(characters)):
        return whole.ids
    alone = [encode(_decoded(piece) or "").ids for piece in pieces]
    return np.concatenate(alone) if all(len(ids) == 1 for ids in alone) else None


def _decoded(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
