"""Whose tokens an export's rows hold: the stored records', or those of its own tokenizer."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from tokentape.engines.samples import Sample, samples_of
from tokentape.export.files import ExportError
from tokentape.formats.selection import LeftOut, TrajectoryData, Wanted, is_other_model
from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import PRESERVE_NOTE, Exchange, TokenIds
from tokentape.model.jsonio import Document, JsonObject, dumps, objects
from tokentape.model.messages import reasoning_of, text_of
from tokentape.model.record import Record, labelled
from tokentape.protocols.completions import prompts_of
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories.tree import Tree
from tokentape.tokenization.outlines import lazy_records
from tokentape.tokenization.records import as_built, build_outlines
from tokentape.tokenization.retokenizing import as_text, is_one_chat, render_anew
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.patches import keeps_history
from tokentape.tokenization.templates.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_WORD = re.compile(r"\w{3,}")
_WORDS_TRIED = 20


class Records(Enum):
    STORED = auto()
    """The export has no build options, or the server's."""
    REBUILT = auto()
    """From the served ids, with options of its own. Nothing of that is stored."""
    RETOKENIZED = auto()


@dataclass(slots=True)
class Findings:
    names: dict[str, list[str]] = field(default_factory=dict)
    """The tokenizers of each model's rows."""
    mismatched: set[str] = field(default_factory=set)
    """The models whose served ids are not what the export's own options give."""
    not_rendered: str | None = None
    """Why the first record that could not be rendered anew could not."""


class Tokens:
    def __init__(self, tokenizers: Tokenizers, records: Records, wanted: Wanted) -> None:
        self._tokenizers, self.records, self._wanted = tokenizers, records, wanted
        self.findings = Findings()

    def rebuilt(self, source: TrajectoryData) -> TrajectoryData:
        calls = {call.id: call for call in source.exchanges.values()}
        try:
            outlines = build_outlines(calls.values(), self._tokenizers)
        except Exception as fault:  # As in a worker, one trajectory must not stop the others.
            logger.exception("The records of %r could not be built.", source.trajectory.id)
            failed = replace(source.trajectory, build_error=f"{type(fault).__name__}: {fault}")
            return replace(source, trajectory=failed, records=[])
        self.findings.mismatched |= {
            str(outline.model)
            for outline in outlines
            if outline.attribution_failure == AttributionFailure.PROMPT_MISMATCH
            and not is_other_model(outline.model, self._wanted)
        }
        info = as_built(source.trajectory, outlines, list(calls.values()))
        records = lazy_records(info, outlines, calls)
        return replace(source, trajectory=info, records=records, exchanges=calls)

    def as_text(
        self, source: TrajectoryData, change: Callable[[Any], Any], left_out: Counter[LeftOut]
    ) -> TrajectoryData:
        """Return the conversations alone. Of the records there remains what they were for."""
        calls = {}
        for call in source.exchanges.values():
            if is_other_model(call.model, self._wanted):
                left_out[LeftOut.OTHER_MODEL] = 1
            elif not is_one_chat(call):
                left_out[LeftOut.NO_CHAT_FORM] = 1
            else:
                calls[call.id] = as_text(call, change)
        nothing = np.empty(0, np.int32), np.empty(0), np.empty(0, np.uint8)
        records = [
            Record(head.id, None, *nothing, head.generations, head.purpose)
            for head in source.heads()
        ]
        return replace(source, records=records, exchanges=calls)

    def rendered(
        self,
        served: TrajectoryData,
        change: Callable[[Any], Any],
        left_out: Counter[LeftOut],
        *,
        edited: bool,
    ) -> TrajectoryData:
        """Return the trajectory with records that are made from its changed text."""
        source, originals = self.as_text(served, change, left_out), served.exchanges.values()
        calls, given = list(source.exchanges.values()), self._tokenizers.chat_template_kwargs or {}
        had_history = False
        if self.records is Records.RETOKENIZED:
            calls = list(map(_for_another_model, calls))
        else:  # Like the rows beside it.
            had_history = any(map(_had_all_history, originals))
        replaced = {
            (turn.exchange.id, turn.sample.generation.index)
            for turn in Tree(originals).replaced_turns()
        }
        tokenizers = replace(self._tokenizers, stock=not keeps_history(given, had_history))
        records, failures = render_anew(calls, tokenizers, replaced, edited=edited)
        for error in failures:
            if error.failure is AttributionFailure.NO_TOKENIZER:
                raise _needed("rendering a conversation anew", error)
            left_out[LeftOut.NOT_RENDERED] += 1
            self.findings.not_rendered = self.findings.not_rendered or error.detail or error.failure
        return replace(source, records=labelled(records, source.trajectory))

    def decoded(self, calls: Sequence[Exchange]) -> Iterator[str]:
        """Yield what the calls' ids spell, but not again what one repeats of the one before."""
        before, checked = np.empty(0, np.int32), set()
        for call in calls:
            if not (sequences := list(_ids_in(call))):
                continue
            vocabulary = self._vocabulary(call)
            if (call.model, call.base_model) not in checked and not _spells(vocabulary, call):
                raise ExportError(
                    f"--sensitive reads what ids spell, and {self._name(call)} does not spell "
                    f"those of {call.model!r}. Pass its own with --tokenizer MODEL=NAME_OR_PATH, "
                    "or pass --retokenize."
                )
            checked.add((call.model, call.base_model))
            for ids in sequences:
                start = shared_prefix_length(before, ids)
                yield _text(vocabulary, ids[_last_tag(vocabulary, ids, start) :])
                before = ids

    def spelled(self, record: Record, source: TrajectoryData) -> str:
        call = source.exchanges[record.generations[-1].exchange_id]
        return _text(self._vocabulary(call), record.token_ids)

    def note_tokenizer(self, source: TrajectoryData, model: str) -> None:
        """Note whose ids a row of this model holds. That of an imported chat can be ""."""
        if self.records is not Records.REBUILT and model in self.findings.names:
            return
        calls = (source.exchanges[key] for key in source.exchanges)
        if (call := next((call for call in calls if (call.model or "") == model), None)) is None:
            return
        name = self._name(call)
        if self.records is Records.REBUILT and any(True for _ in _ids_in(call)):
            if not (self._tokenizers.has(call.model, call.base_model)):
                name = call.base_model
            elif not _spells(self._vocabulary(call), call):
                name = call.base_model
                self.findings.mismatched.add(model)
        names = self.findings.names.setdefault(model, [])
        names += [name] if name and name not in names else []

    def _name(self, call: Exchange) -> str | None:
        name: str | None = self._tokenizers.choice(call.model, call.base_model)
        return name

    def _vocabulary(self, call: Exchange) -> Vocabulary:
        try:
            return self._tokenizers.find(call.model, call.base_model).vocabulary
        except AttributionError as error:
            raise _needed("--sensitive, which reads what ids spell,", error) from None


def _needed(use: str, error: AttributionError) -> ExportError:
    """Leaving the rows out would lose them for good, since a cursor does not come back."""
    return ExportError(
        f"{error.detail} For {use} pass --tokenizer [MODEL=]NAME_OR_PATH, or leave that model "
        "out with --model."
    )


def _had_all_history(call: Exchange) -> bool:
    return PRESERVE_NOTE in call.notes or any(g.token_ids is None for g in call.generations)


def _for_another_model(call: Exchange) -> Exchange:
    """Neither the template nor the engine that served it has a say."""
    request: JsonObject = call.chat_request | {"chat_template": None}
    body = Document(lambda: dumps(request), lambda: request)
    return replace(call, request_body=body, engine=None, base_model=None)


def _ids_in(call: Exchange) -> Iterator[TokenIds]:
    for generation in call.generations:
        parts = [p for p in (generation.prompt_token_ids, generation.token_ids) if p is not None]
        if parts:
            yield np.concatenate(parts)
    if next(samples_of(call)).is_raw:
        for prompt in prompts_of(call.chat_request):
            if isinstance(prompt, list):
                yield np.array([n for n in prompt if type(n) is int and 0 <= n < 2**31], np.int32)


def _last_tag(vocabulary: Vocabulary, ids: TokenIds, start: int) -> int:
    """Go back to the last added token, so that no value is found without its beginning."""
    earlier = range(start - 1, -1, -1)
    return next((at for at in earlier if vocabulary.added_text(int(ids[at]))), 0)


def _text(vocabulary: Vocabulary, ids: TokenIds) -> str:
    listed = ids.clip(0).tolist()
    pieces = zip(listed, vocabulary.pieces(listed), strict=True)
    added = vocabulary.added_text
    # A tag between two texts is no part of either, but some vocabularies add plain words too.
    spelled = (b"\n" if piece[:1] in b"<[" and added(n) else piece for n, piece in pieces)
    return b"".join(spelled).decode(errors="replace")


def _spells(vocabulary: Vocabulary, call: Exchange) -> bool:
    """Whether a call's ids are of this vocabulary. In another, they spell few of its words."""
    sample: Sample = next(samples_of(call))
    asked, reply = objects(sample.messages)[-1:], sample.reply
    texts = [text_of(reply), reasoning_of(reply)] if sample.generation.token_ids is not None else []
    if sample.generation.prompt_token_ids is not None and not sample.is_raw:
        texts += [m["content"] for m in asked if isinstance(m.get("content"), str)]
    words = [word for text in texts for word in _WORD.findall(text[:1000])[:_WORDS_TRIED]]
    spelled = _text(vocabulary, next(_ids_in(call)))
    return 2 * sum(word in spelled for word in words) >= len(words)
