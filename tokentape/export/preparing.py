"""What is done to a trajectory between reading it and shaping its rows."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tokentape.export.files import ExportError
from tokentape.export.notes import Notes, digest
from tokentape.export.repeats import Repeats, fingerprint
from tokentape.export.sensitive.cleaning import Cleaner, Sensitive
from tokentape.export.sensitive.detection import Detector
from tokentape.export.sensitive.patterns import Patterns
from tokentape.export.splitting import Split, Splitter, ties_of
from tokentape.export.tokens import Records, Tokens
from tokentape.formats.registry import Format, FormatOptions
from tokentape.formats.selection import LeftOut, Takes, TrajectoryData
from tokentape.model.jsonio import JsonObject
from tokentape.tokenization.templates.catalog import Tokenizers


@dataclass(frozen=True, slots=True)
class Preparation:
    sensitive: Sensitive = Sensitive.KEEP
    patterns: Patterns = field(default_factory=Patterns)
    dedupe: bool = False
    eval_fraction: float | None = None
    retokenize: JsonObject | None = None
    """The build options to render with."""

    def check(self, format: Format) -> None:
        if self.sensitive is Sensitive.KEEP and self.patterns != Patterns():
            raise ExportError("Patterns and phone regions need --sensitive redact or leave-out.")
        if self.sensitive is Sensitive.REDACT and format.shape.is_dump:
            raise ExportError(
                "The format exchanges holds calls as they were, so it cannot be redacted. Use "
                "--sensitive leave-out, or another format."
            )
        if self.retokenize is None:
            return
        if format.is_rl or format.shape.takes is Takes.CALLS:
            why = "needs the ids that were sampled" if format.is_rl else "renders no tokens"
            raise ExportError(f"--retokenize is for records and trl-sft. {format} {why}.")
        if "tokenizer" not in self.retokenize:
            raise ExportError("--retokenize needs --tokenizer, for the model that is to learn.")

    def settings(self) -> JsonObject:
        return {
            "sensitive": self.sensitive.value,
            "dedupe": self.dedupe,
            "eval_fraction": self.eval_fraction,
            "retokenize": self.retokenize is not None,
        }

    def private_settings(self) -> JsonObject:
        """Return those that a cursor keeps too. No file has them: a pattern may quote a value."""
        patterns = [sorted(set(own)) for own in asdict(self.patterns).values()]
        return {
            "patterns": digest(patterns) if any(patterns) else None,
            "tokenizer options": self.retokenize,
        }


@dataclass(slots=True)
class Prepared:
    source: TrajectoryData | None
    """None if it has no rows."""
    left_out: Counter[LeftOut]
    is_redacted: bool = False
    fingerprint: str | None = None


class Preparer:
    def __init__(
        self,
        asked: Preparation,
        options: FormatOptions,
        tokenizers: Tokenizers | None,
        *,
        is_own: bool,
        scratch: sqlite3.Connection,
        notes: Notes,
    ) -> None:
        """`is_own` says that the stored records were not built with these tokenizers."""
        records = Records.REBUILT if is_own else Records.STORED
        self._format = options.format
        self._has_tokens = options.format.shape.takes is not Takes.CALLS
        if not self._has_tokens:
            records = Records.STORED
        elif asked.retokenize is not None:
            records = Records.RETOKENIZED
        self.tokens = Tokens(tokenizers or Tokenizers(), records, options.wanted)
        self.repeats = Repeats(notes) if asked.dedupe else None
        fraction = asked.eval_fraction
        self.splitter = Splitter(fraction, scratch, notes) if fraction else None
        self.cleaner = None
        if asked.sensitive is not Sensitive.KEEP:
            detector = Detector(asked.patterns)
            self.cleaner = Cleaner(asked.sensitive, detector, options, self.tokens, notes)
        self.finds: Counter[str] = Counter()
        """By kind. A value counts once in each trajectory that holds it."""

    def name(self, trajectory_id: str) -> str:
        return self.cleaner.name(trajectory_id) if self.cleaner else trajectory_id

    def ties(self, source: TrajectoryData) -> list[str]:
        """Prompts that differ only in sensitive values are one, since their rows would be."""
        return ties_of(source, self.cleaner.masked if self.cleaner else _unchanged)

    def split_of(self, source: TrajectoryData) -> Split | None:
        return self.splitter.split_of(self.ties(source)) if self.splitter else Split.TRAIN

    def prepare(self, source: TrajectoryData, *, is_placed: bool) -> Prepared:
        """One that has no split is searched all the same, since the index has its name."""
        prepared = self._changed(source, self.finds)
        if not is_placed:
            return Prepared(None, Counter([LeftOut.SPLIT_CONFLICT]))
        if prepared.source is None:
            return prepared
        if (members := source.members) and self.cleaner:
            prepared.source = replace(prepared.source, members=lambda: self._cleaned(members()))
        if self.repeats and (own := fingerprint(prepared.source.exchanges.values())):
            if self.repeats.is_repeat(source.trajectory.id, own):
                return Prepared(None, Counter([LeftOut.DUPLICATE]))
            prepared.fingerprint = own
        return prepared

    def note_rows(self, trajectory_id: str, prepared: Prepared, models: set[str]) -> None:
        """Only a trajectory that has rows can stand for its repeats."""
        if self.repeats and prepared.fingerprint:
            self.repeats.note_written(trajectory_id, prepared.fingerprint)
        if prepared.source and self._has_tokens:
            for model in models:
                self.tokens.note_tokenizer(prepared.source, model)

    def _cleaned(self, members: Iterable[TrajectoryData]) -> Iterator[TrajectoryData]:
        """A pair holds the text of another trajectory too."""
        return filter(None, (self._changed(member, Counter()).source for member in members))

    def _changed(self, source: TrajectoryData, finds: Counter[str]) -> Prepared:
        prepared, records = Prepared(source, Counter()), self.tokens.records
        has_calls = bool(source.exchanges) and not source.trajectory.set_aside
        if records is Records.REBUILT and has_calls:
            prepared.source = source = self.tokens.rebuilt(source)
        if self.cleaner:
            cleaned = self.cleaner.clean(source, prepared.left_out, finds)
            prepared.source, prepared.is_redacted = cleaned
        elif records is Records.RETOKENIZED and has_calls:
            rendered = self.tokens.rendered(source, _unchanged, prepared.left_out, edited=False)
            prepared.source = rendered
        if (rest := prepared.source) and prepared.left_out:
            is_empty = not (rest.records if self._has_tokens else rest.exchanges)
            # The reason is better than no_records, and a pair needs the whole of a rollout.
            needs_all = self._format.shape.compares_rollouts
            prepared.source = None if is_empty or needs_all else rest
        return prepared


def _unchanged(value: Any) -> Any:
    return value
