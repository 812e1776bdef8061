"""Completions histories: one prompt of ids or of text, tiled by spans that know their sources."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from tokentape.client.errors import HistoryError
from tokentape.client.histories.base import BaseHistory, Origin
from tokentape.client.histories.source import Source, generation_of, pick, require_indices
from tokentape.model import record
from tokentape.model.exchange import Generation
from tokentape.model.jsonio import as_object
from tokentape.model.messages import text_of
from tokentape.protocols.completions import prompts_of
from tokentape.tokenization import composer
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.vocabulary import Vocabulary

_Prompt = TypeVar("_Prompt", str, list[int])


@dataclass(frozen=True, slots=True)
class PromptSpan:
    """`prompt[start:end]` is a choice's output, a request's prompt from `offset` on, or yours."""

    start: int
    end: int
    source: Source | None = None
    offset: int = 0


@dataclass(eq=False)
class _CompletionsHistory(BaseHistory, Generic[_Prompt]):
    prompt: _Prompt
    """The last prompt and its completion."""
    spans: list[PromptSpan] = field(default_factory=list, kw_only=True)

    def __post_init__(self) -> None:
        self.spans = self.spans or [PromptSpan(0, len(self.prompt))]

    @property
    def sampled_spans(self) -> list[PromptSpan]:
        return [span for span in self.spans if span.source and span.source.generation]

    def replace(self, start: int, end: int, new: _Prompt) -> None:
        """Put your own tokens or text in the place of `prompt[start:end]`, and mend the spans."""
        if not 0 <= start <= end <= len(self.prompt):
            raise IndexError(f"{start}:{end} is no part of a prompt of length {len(self.prompt)}.")
        self.prompt = self.prompt[:start] + new + self.prompt[end:]
        self.spans = _mended(self.spans, start, end, len(new))

    @classmethod
    def _view(cls, origin: Origin) -> Self:
        spans: list[PromptSpan] = []
        for exchange, generation in origin.history.samples:
            sent = Source(exchange, prompt_index=generation.prompt_index)
            sampled = replace(sent, choice_index=generation.index)
            prompt, output = cls._original(sent), cls._original(sampled)
            if len(prompt) > (known := spans[-1].end if spans else 0):
                spans.append(PromptSpan(known, len(prompt), sent, offset=known))
            spans.append(PromptSpan(len(prompt), len(prompt) + len(output), sampled))
        history = cls(prompt + output, spans=spans, model=exchange.model)
        history._attach(origin)
        return history

    @classmethod
    def _original(cls, source: Source) -> Any:
        require_indices(source, {"prompt_index"}, {"prompt_index", "choice_index"})
        prompt = pick(prompts_of(as_object(source.exchange.request)), source.prompt_index, source)
        own = [g for g in source.exchange.generations if g.prompt_index == source.prompt_index]
        if source.choice_index is None:
            return cls._sent(prompt, own)
        if (generation := generation_of(source)) not in own:
            raise HistoryError(f"{source} names a choice of another prompt.")
        return cls._output(generation)

    @staticmethod
    @abstractmethod
    def _sent(prompt: Any, generations: list[Generation]) -> _Prompt: ...

    @staticmethod
    @abstractmethod
    def _output(generation: Generation) -> _Prompt: ...

    def _sources(self) -> list[Source]:
        return [span.source for span in self.spans if span.source]

    def _state(self) -> object:
        return self.model, self.prompt[:], list(self.spans)

    def _check_items(self) -> None:
        if not _tile(self.spans, len(self.prompt)):
            raise HistoryError("The spans do not tile the prompt. Edit it with replace().")
        for span in self.spans:
            if span.source is None:
                continue
            original = self._original(span.source)
            if span.source.choice_index is None:
                original = original[span.offset : span.offset + span.end - span.start]
            if self.prompt[span.start : span.end] != original:
                raise HistoryError(
                    f"prompt[{span.start}:{span.end}] differs from {span.source}. "
                    "Edit it with replace()."
                )

    def _compose(self, tokenizers: Tokenizers, model: str) -> record.Record:
        parts: list[Any] = []
        start = 0
        for span in self.spans:
            if sample := self._sample(span.source):
                # All between two samples is one part, since text encodes differently in pieces.
                parts += [self.prompt[start : span.start], sample]
                start = span.end
        parts = [part for part in [*parts, self.prompt[start:]] if part]
        return composer.tokenize_text(parts, tokenizers, model=model, edited=self.edited)


class TokenCompletionsHistory(_CompletionsHistory[list[int]]):
    """A Completions conversation as ids. It is the view wherever every choice has them."""

    def _compose(self, tokenizers: Tokenizers, model: str) -> record.Record:
        from tokenizers import Tokenizer, models  # Few callers need it.

        # Nothing is encoded, so an empty vocabulary stands in for the model's.
        empty = ChatModel(Vocabulary(Tokenizer(models.BPE())), {}, {})
        return super()._compose(Tokenizers(empty), model)

    @staticmethod
    def _sent(prompt: Any, generations: list[Generation]) -> list[int]:
        served = (g.prompt_token_ids for g in generations if g.prompt_token_ids is not None)
        return next((ids.tolist() for ids in served), [])

    @staticmethod
    def _output(generation: Generation) -> list[int]:
        return [] if generation.token_ids is None else generation.token_ids.tolist()


class StringCompletionsHistory(_CompletionsHistory[str]):
    """A Completions conversation as text. A choice that has ids still keeps them."""

    @staticmethod
    def _sent(prompt: Any, generations: list[Generation]) -> str:
        if not isinstance(prompt, str):
            raise HistoryError(
                "A prompt of ids was answered without ids, so neither view holds it."
            )
        return prompt

    @staticmethod
    def _output(generation: Generation) -> str:
        return text_of(generation.message)


def _tile(spans: list[PromptSpan], length: int) -> bool:
    starts, ends = [span.start for span in spans], [span.end for span in spans]
    return [*starts, length] == [0, *ends] and ends == sorted(ends)


def _mended(spans: list[PromptSpan], start: int, end: int, length: int) -> list[PromptSpan]:
    """Return the spans after `start:end` has given way to something of `length`."""
    before = [_cut(span, span.start, start) for span in spans if span.start < start]
    after = [_cut(span, end, span.end) for span in spans if span.end > end]
    shift = length - (end - start)
    own = [PromptSpan(start, start + length)] if length else []
    return before + own + [replace(s, start=s.start + shift, end=s.end + shift) for s in after]


def _cut(span: PromptSpan, start: int, end: int) -> PromptSpan:
    """Return a span's part within `start:end`. Part of a sample is no sample."""
    start, end = max(start, span.start), min(end, span.end)
    if (start, end) == (span.start, span.end):
        return span
    if span.source is None or span.source.choice_index is not None:
        return PromptSpan(start, end)
    return PromptSpan(start, end, span.source, span.offset + start - span.start)
