"""`--sensitive`: what becomes of a trajectory that holds a sensitive value.

The whole trajectory is judged, since its records repeat one another, and it is judged before it is
shaped, so that no format can write what was not looked at.
"""

import hashlib
import hmac
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from typing import Any

from tokentape.engines.native import turns_before
from tokentape.engines.samples import samples_of
from tokentape.export.notes import Notes, digest
from tokentape.export.sensitive.detection import PLACEHOLDER, Detector
from tokentape.export.sensitive.redaction import Redactor
from tokentape.export.tokens import Records, Tokens
from tokentape.formats.registry import FormatOptions
from tokentape.formats.selection import LeftOut, Takes, TrajectoryData, is_other_model
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import text_of
from tokentape.model.names import is_made
from tokentape.model.record import LazyRecords, Record
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.retokenizing import prompt_of


class Sensitive(StrEnum):
    KEEP = "keep"
    REDACT = "redact"
    LEAVE_OUT = "leave-out"


_PUBLIC_FILTERS = ("model", "run", "since", "until")
_CALL_LABELS = ("metadata", "error", "thread")
_HIDDEN = "[HIDDEN]"


class Cleaner:
    def __init__(
        self,
        mode: Sensitive,
        detector: Detector,
        options: FormatOptions,
        tokens: Tokens,
        notes: Notes,
    ) -> None:
        self._mode, self._detector, self._tokens, self._notes = mode, detector, tokens, notes
        self._format, self._wanted = options.format, options.wanted

    def clean(
        self, source: TrajectoryData, left_out: Counter[LeftOut], finds: Counter[str]
    ) -> tuple[TrajectoryData | None, bool]:
        """Return what may be written, and whether anything was found."""
        redactor = Redactor(self._detector)
        cleaned = self._cleaned(source, redactor, left_out)
        finds += redactor.counts
        return cleaned, bool(redactor.counts)

    def _cleaned(
        self, source: TrajectoryData, redactor: Redactor, left_out: Counter[LeftOut]
    ) -> TrajectoryData | None:
        info, calls = source.trajectory, self._calls(source)
        conversations = [part for call in calls for part in self._conversation(call)]
        labels: list[Any] = [info.metrics, info.metadata, info.set_aside, info.build_error]
        labels += [[getattr(call, name) for name in _CALL_LABELS] for call in calls]
        # A pattern for numbers would find some in any long hash.
        ids = [call.id for call in calls if not is_made(call.id)]
        names = [name for name in (info.id, info.run, info.group) if name and not is_made(name)]
        is_retokenized = self._tokens.records is Records.RETOKENIZED
        if self._format.shape.has_ids and not is_retokenized:
            # Ids can hold more than the messages, such as reasoning that the agent was not sent.
            # A failed call may name a model that has no tokenizer, and only a dump writes its ids.
            is_dump = self._format.shape.is_dump
            conversations += self._tokens.decoded([c for c in calls if c.generations or is_dump])
        redactor.learn([conversations, labels, ids, names])
        for name in filter(redactor.holds_any, names):
            self._notes.set(f"renamed {digest(name)}", "yes")
        if redactor.counts and (self._mode is Sensitive.LEAVE_OUT or redactor.holds_any(ids)):
            left_out[LeftOut.SENSITIVE] += 1
            return None
        is_edited = redactor.holds_any(conversations)
        if is_edited and self._format.is_rl:
            left_out[LeftOut.EDITED] += 1
            return None
        source = replace(source, trajectory=self._redacted(info, redactor))
        if self._format.shape.omits(info):
            return source  # It has no rows.
        if is_edited and self._format.shape.takes is Takes.CALLS:
            source = self._tokens.as_text(source, redactor.redact, left_out)
            if redactor.holds_any([_seams(call) for call in source.exchanges.values()]):
                left_out[LeftOut.SENSITIVE] += 1
                return None
            for call in source.exchanges.values():
                call.base_model = redactor.redact(call.base_model)
            return source
        if is_retokenized or (is_edited and source.records):
            source = self._tokens.rendered(source, redactor.redact, left_out, edited=is_edited)
            return self._proved(source, redactor, left_out)
        return _relabelled(source, redactor)

    def name(self, name: str) -> str:
        """Return what stands for a trajectory, a run or a group in every file."""
        if is_made(name):
            return name
        is_sensitive = self._detector.find(name) or self._notes.get(f"renamed {digest(name)}")
        return self._alias(name) if is_sensitive else name

    def masked(self, value: Any) -> Any:
        """Redact a value by itself."""
        (redactor := Redactor(self._detector)).learn(value)
        return redactor.redact(value)

    def public(self, manifest: JsonObject) -> JsonObject:
        """A filter may be a search for the very value, and nothing need give that away."""
        filters = {
            name: value if name in _PUBLIC_FILTERS or isinstance(value, int | float) else _HIDDEN
            for name, value in manifest["filters"].items()
        }
        filters |= {name: self.name(filters[name]) for name in ("model", "run") if name in filters}
        named = {name: manifest[name] for name in ("cursor", "tokenizers")}
        return manifest | dict(self.masked(named)) | {"filters": filters}

    def _calls(self, source: TrajectoryData) -> list[Exchange]:
        calls = source.exchanges.values()
        if self._format.shape.is_dump:
            return list(calls)
        return [call for call in calls if not is_other_model(call.model, self._wanted)]

    def _conversation(self, call: Exchange) -> Iterator[Any]:
        yield [prompt_of(call), _seams(call)]
        if not (first := next(samples_of(call))).has_chat_form:
            yield [[medium.url, medium.settings] for medium in first.media]  # Records list them.
        for generation in call.generations:
            yield turns_before(call, generation)
            yield [generation.message, generation.stop_reason, generation.weight_versions]
            if generation.pieces:
                yield "".join(generation.pieces).encode("latin-1").decode(errors="replace")
        yield [call.model, call.sampling, call.purpose]
        if self._format.shape.takes is Takes.CALLS:
            yield call.base_model
        if self._format.shape.has_whole_calls:
            yield [call.request, call.chat_request, call.response, call.response_id]
            yield [call.overrides, call.notes]

    def _proved(
        self, source: TrajectoryData, redactor: Redactor, left_out: Counter[LeftOut]
    ) -> TrajectoryData | None:
        """A template joins texts, such as a reply and the beginning that it was given."""
        for record in source.records:
            redactor.learn(text := PLACEHOLDER.sub("\n", self._tokens.spelled(record, source)))
            if redactor.holds_any(text):
                left_out[LeftOut.SENSITIVE] += 1
                return None
        return source

    def _redacted(self, info: TrajectoryInfo, redactor: Redactor) -> TrajectoryInfo:
        metrics = redactor.redact(info.metrics)
        return replace(
            info,
            id=self.name(info.id),
            name=info.name and self.name(info.id),
            run=info.run and self.name(info.run),
            group=info.group and self.name(info.group),
            build_error=redactor.redact(info.build_error),
            metrics={key: None if isinstance(v, str) else v for key, v in metrics.items()},
            metadata=redactor.redact(info.metadata),
        )

    def _alias(self, name: str) -> str:
        """A plain hash would let anyone test a guess. The key stays in the store."""
        if (key := self._notes.get("key")) is None:
            self._notes.set("key", key := secrets.token_hex(16))
        return f"redacted-{hmac.new(key.encode(), name.encode(), hashlib.sha256).hexdigest()[:24]}"


def _seams(call: Exchange) -> list[str]:
    """Return each reply that goes on from the request's last words, together with those."""
    return [
        PLACEHOLDER.sub("\n", "".join(map(text_of, [*objects(sample.messages)[-1:], sample.reply])))
        for sample in samples_of(call)
        if sample.is_prefilled or sample.is_raw
    ]


def _relabelled(source: TrajectoryData, redactor: Redactor) -> TrajectoryData:
    """The tokens stay exact, since no value is in them."""
    records, redact = source.records, redactor.redact

    def record(ordinal: int) -> Record:
        own = records[ordinal]
        generations = [replace(g, metadata=redact(g.metadata)) for g in own.generations]
        return replace(own, generations=generations)

    if isinstance(records, LazyRecords):
        source = replace(
            source, records=replace(records, trajectory=source.trajectory, assemble=record)
        )
    if not redactor.counts:
        return source
    calls = {
        c.id: replace(c, **{name: redact(getattr(c, name)) for name in _CALL_LABELS})
        for c in source.exchanges.values()
    }
    return replace(source, exchanges=calls)
