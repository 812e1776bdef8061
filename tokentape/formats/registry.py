"""The formats. A new one is a member of `Format`, and nothing else needs to know of it.

In `columns`, a string names a type ("json" is any value, as text, and "image" a picture), `[x]`
is a list of x, and a dict is a struct.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from typing import Any, Self

import numpy as np
from cachetools import LRUCache

from tokentape.formats import images, tokens
from tokentape.formats.art import art_rows
from tokentape.formats.atif import atif_rows
from tokentape.formats.dpo import dpo_rows
from tokentape.formats.dump import dump_trajectory
from tokentape.formats.openai_chat import chat_rows
from tokentape.formats.selection import (
    Caveat,
    FormatError,
    Include,
    LeftOut,
    Material,
    Takes,
    TrajectoryData,
    Wanted,
    caveats_of,
    select,
)
from tokentape.formats.trl_chat import trl_chat_rows
from tokentape.model import jsonio
from tokentape.model.exchange import IMPORT_NOTE
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text
from tokentape.model.record import Record
from tokentape.model.trajectory import TrajectoryInfo

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
ARROW = "application/vnd.apache.arrow.stream"
"""The media type of rows in their columns."""

_GROUPS_KEPT = 64


@dataclass(frozen=True, slots=True)
class Shape:
    takes: Takes
    rows: Callable[[Material], Iterable[JsonObject]]
    """Makes one trajectory's rows. Its id, revision, run, group and reward are added to them."""
    columns: JsonObject | None = None
    """For Parquet. Without them the format is always JSONL."""
    needs_advantage: bool = False
    carrier: images.Carrier | None = None
    """How its rows carry a record's images."""
    has_whole_calls: bool = False
    """Whether its rows hold whole requests and responses, and not only conversations."""
    has_ids: bool = True
    """Whether its rows can hold token ids."""
    is_dump: bool = False
    """Whether it holds everything that is stored, and so also what was set aside."""
    compares_rollouts: bool = False
    """Whether a row is made of whole rollouts of one group, and so changes with any member."""

    def omits(self, trajectory: TrajectoryInfo) -> bool:
        """Whether it makes no row of this trajectory, whatever that holds."""
        return bool(trajectory.set_aside) and not self.is_dump


def _tensor(kind: str) -> JsonObject:
    return {"data": [kind], "dtype": "string", "shape": ["int64"]}


_IDS, _MASK, _REALS, _EXPERTS = ["int32"], ["uint8"], ["float64"], [[["int32"]]]
_EXTENT = {"start": "int64", "end": "int64", "exchange_id": "string"}
_RECORD = {
    **dict.fromkeys(("id", "trajectory_id", "run", "group", "model"), "string"),
    "revision": "int64",
    "reward": "float64",
    "record_count": "int64",
    **dict.fromkeys(("trajectory_metrics", "trajectory_metadata"), "json"),
    "top_token_ids": [_IDS],
    "top_logprobs": [_REALS],
}
_TURN = {**_EXTENT, "reward": "float64", "metadata": "json"}
_TRAINED_RECORD = {**_RECORD, "truncated": "bool", "turn_rewards": [_TURN]}
_RL_RECORD = {
    **_TRAINED_RECORD,
    "advantage": "float64",
    "weight_versions": ["string"],
    "logprobs_mode": "string",
    "sampling": ["json"],
}


class Format(StrEnum):
    shape: Shape

    def __new__(cls, name: str, shape: Shape | None = None) -> Self:
        assert shape is not None
        member = str.__new__(cls, name)
        member._value_, member.shape = name, shape
        return member

    @property
    def is_rl(self) -> bool:
        return self.shape.takes is Takes.ON_POLICY

    # fmt: off
    RECORDS = "records", Shape(Takes.ALL, tokens.whole_records, {
        **_RECORD,
        "purpose": "string",
        "token_ids": _IDS,
        "logprobs": _REALS,
        "flags": _MASK,
        "loss_mask": _MASK,
        "generations": [{
            **_TURN,
            "index": "int64",
            "trained": "bool",
            **dict.fromkeys(("finish_reason", "evidence_problem", "logprobs_mode"), "string"),
            **dict.fromkeys(("sampling", "weight_versions"), "json"),
        }],
        "content_attribution_complete": "bool",
        "attribution_failure": "string",
        "spans": [{**_EXTENT, "kind": "string", "message_index": "int64"}],
        "images": [images.ENTRY],
        "edited": "bool",
        "routed_experts": _EXPERTS,
        "sampling_mask": [_IDS],
        "split_reason": {
            **dict.fromkeys(("kind", "record_id", "advice"), "string"), "token": "int64"
        },
    }, carrier=images.RECORDS)
    TRL_SFT = "trl-sft", Shape(Takes.TRAINABLE, tokens.each_record(tokens.trl_sft), {
        **_TRAINED_RECORD,
        "input_ids": _IDS,
        "labels": _IDS,
    }, carrier=images.TRL_SFT)
    TRL_GRPO = "trl-grpo", Shape(Takes.ON_POLICY, tokens.each_record(tokens.trl_grpo), {
        **_RL_RECORD,
        "prompt_ids": _IDS,
        "completion_ids": _IDS,
        "logprobs": _REALS,
        "env_mask": _MASK,
        "sampling_mask": [_IDS],
    })
    VERL = "verl", Shape(Takes.ON_POLICY, tokens.each_record(tokens.verl), {
        **_RL_RECORD,
        "prompt_ids": _IDS,
        "response_ids": _IDS,
        "response_mask": _MASK,
        "response_logprobs": _REALS,
        "reward_score": "float64",
        "num_turns": "int64",
        "metrics": {"generate_sequences": "float64"},
        "routed_experts": _EXPERTS,
    }, carrier=images.VERL)
    SLIME = "slime", Shape(Takes.ON_POLICY, tokens.each_record(tokens.slime), {
        **_RL_RECORD,
        "tokens": _IDS,
        "loss_mask": _MASK,
        "rollout_log_probs": _REALS,
        "status": "string",
        **dict.fromkeys(("response_length", "index", "rollout_id", "group_index"), "int64"),
        "rollout_routed_experts": _EXPERTS,
        **dict.fromkeys(("rollout_top_p_token_ids", "rollout_top_p_token_offsets"), _IDS),
    }, carrier=images.SLIME)
    TINKER = "tinker", Shape(Takes.ON_POLICY, tokens.each_record(tokens.tinker), {
        **_RL_RECORD,
        "model_input": {"chunks": [{"type": "string", "tokens": _IDS}]},
        "loss_fn_inputs": {
            "target_tokens": _tensor("int64"),
            "logprobs": _tensor("float32"),
            "advantages": _tensor("float32"),
        },
    }, needs_advantage=True, carrier=images.TINKER)
    ART = "art", Shape(Takes.ON_POLICY, art_rows, carrier=images.IN_THE_CALLS, has_whole_calls=True)
    OPENAI = "openai", Shape(Takes.CALLS, lambda given: (
        chat_rows(given.source, given.wanted, given.left_out)
    ), has_ids=False)
    EXCHANGES = "exchanges", Shape(Takes.CALLS, lambda given: [
        dump_trajectory(given.source.trajectory, map(
            given.source.exchanges.__getitem__, given.source.exchanges
        ))
    ], has_whole_calls=True, is_dump=True)
    DPO = "dpo", Shape(Takes.CALLS, dpo_rows, has_ids=False, compares_rollouts=True)
    ATIF = "atif", Shape(Takes.CALLS, atif_rows)
    TRL_CHAT = "trl-chat", Shape(Takes.CALLS, trl_chat_rows, has_ids=False)
    # fmt: on


@dataclass(frozen=True, slots=True)
class FormatOptions:
    format: Format = Format.RECORDS
    model: str | None = None
    max_tokens: int | None = None
    include: frozenset[Include] = frozenset()
    scale_advantages: bool = False
    """Whether to divide an advantage by the standard deviation of its group's rewards."""
    exclude: frozenset[Caveat] = frozenset()

    def __post_init__(self) -> None:
        is_trained = self.format.shape.takes is Takes.TRAINABLE
        applies = {Caveat.IMAGE_RANGES_UNKNOWN} if is_trained else set()
        if self.exclude - applies and not self.format.is_rl:
            raise FormatError(f"Only the RL formats can exclude rows, and {self.format} is none.")
        if self.format.shape.is_dump and self.max_tokens is not None:
            raise FormatError("The format exchanges is lossless, so it takes no token limit.")

    @property
    def wanted(self) -> Wanted:
        shape = self.format.shape
        carrier = shape.carrier if Include.IMAGES in self.include else None
        return Wanted(shape.takes, self.model, self.max_tokens, self.include, self.exclude, carrier)

    @property
    def columns(self) -> JsonObject | None:
        """Images add theirs only if they are included: TRL takes `images` for a vision data set."""
        columns, carrier = self.format.shape.columns, self.wanted.carrier
        return columns and columns | (carrier.columns if carrier else {})


@dataclass(slots=True)
class Shaped:
    """A trajectory's rows. They are made as they are taken, and the rest counts up to there."""

    rows: Iterator[JsonObject] = field(default_factory=lambda: iter(()))
    """Token lists are numpy arrays. A list that is too long to hold is an iterator."""
    left_out: Counter[LeftOut] = field(default_factory=Counter)
    caveats: Counter[Caveat] = field(default_factory=Counter)
    """Of the records that the rows hold."""
    verdicts: list[bool] = field(default_factory=list)
    """Whether each record so far was kept."""
    has_more: Callable[[], bool] = bool
    """Whether more rows may follow."""


class Shaper:
    """Makes the rows of one export, and sees to it that RL rows are all of one model."""

    def __init__(self, options: FormatOptions, model: str | None = None) -> None:
        self.options = options
        self.model = model
        """The model of the RL rows so far."""
        self._groups: LRUCache[tuple[str | None, str | None], Any] = LRUCache(_GROUPS_KEPT)

    def shape(
        self, source: TrajectoryData, delivered: int = 0, verdicts: Iterable[bool] = ()
    ) -> Shaped:
        """Return a trajectory's rows. They raise FormatError if they would mix two models.

        The first `delivered` are skipped. With the `verdicts` from then, they are not even made.
        """
        format, wanted, info = self.options.format, self.options.wanted, source.trajectory
        shaped = Shaped()
        if reason := _why_not(source, format):
            shaped.left_out[reason] += 1
            return shaped
        if wanted.takes is Takes.CALLS:
            # These rows only refer to the calls, and the first page counts all that is left out.
            counts = Counter() if delivered else shaped.left_out
            made = format.shape.rows(Material(source, wanted, (), counts, self._groups))
            rest = deque(islice(made, delivered, None))
            rows: Iterable[JsonObject] = (rest.popleft() for _ in range(len(rest)))
            shaped.has_more = lambda: bool(rest)
        else:
            if not delivered and _lacks_a_conversation(source):
                shaped.left_out[LeftOut.BUILD_ERROR] += 1
            shaped.verdicts += islice(verdicts, len(source.records))
            given = Material(source, wanted, self._select(source, shaped), shaped.left_out)
            rows = islice(format.shape.rows(given), max(delivered - sum(shaped.verdicts), 0), None)
            shaped.has_more = lambda: len(shaped.verdicts) < len(source.records)
        labels = {"trajectory_id": info.id, "revision": info.revision}
        labels |= {"run": info.run, "group": info.group, "reward": info.reward}
        if format.is_rl:
            labels["advantage"] = source.advantage
        if format is Format.ART and info.reward is None:
            del labels["reward"]  # ART refuses null, and a judge may score the trajectory later.
        if format is Format.ATIF:
            labels = {}  # It refuses other fields than its own, and has them in `extra`.
        shaped.rows = (row | labels for row in rows)
        return shaped

    def _select(self, source: TrajectoryData, shaped: Shaped) -> Iterator[Record]:
        for record in select(source, self.options.wanted, shaped.left_out, shaped.verdicts):
            if self.options.format.is_rl:
                self._check_model(column_text(self.options.model or record.model) or "")
            if (takes := self.options.format.shape.takes) is not Takes.ALL:
                shaped.caveats.update(caveats_of(record, takes))
            yield record

    def _check_model(self, model: str) -> None:
        if self.model not in (None, model):
            raise FormatError(
                f"The format {self.options.format} takes one model's tokens, and there are "
                f"{self.model!r} and {model!r}. Choose one with the model filter (--model), or "
                "take all that begin alike as one, with a filter such as 'policy*'."
            )
        self.model = model


def json_parts(row: JsonObject) -> Iterator[bytes]:
    """Write a row as JSON, taking from its iterators one item at a time."""
    if not any(isinstance(value, Iterator) for value in row.values()):
        yield jsonio.dumps_strict(row)
        return
    for place, (name, value) in enumerate(row.items()):
        yield b"%b%b:" % (b"," if place else b"{", jsonio.dumps(name))
        if isinstance(value, Iterator):
            yield b"["
            yield from (b"," * bool(n) + jsonio.dumps_strict(item) for n, item in enumerate(value))
            yield b"]"
        else:
            yield jsonio.dumps_strict(value)
    yield b"}"


def held_whole(row: JsonObject) -> JsonObject:
    return {name: list(v) if isinstance(v, Iterator) else v for name, v in row.items()}


def _lacks_a_conversation(source: TrajectoryData) -> bool:
    """One imported conversation can fail its check while the trajectory's others have records."""
    if not source.trajectory.build_error:
        return False
    held = {g.exchange_id for head in source.heads() for g in head.generations}
    return any(IMPORT_NOTE in source.exchanges[key].notes for key in source.exchanges.keys() - held)


def _why_not(source: TrajectoryData, format: Format) -> LeftOut | None:
    if format.shape.omits(source.trajectory):
        return LeftOut.SET_ASIDE
    if source.is_deleted:
        return LeftOut.DELETED
    if source.is_pending:
        return LeftOut.BUILD_PENDING
    if format.shape.takes is Takes.CALLS:
        return None
    if format.is_rl and source.trajectory.has_gap:
        return LeftOut.GAP
    if not source.records:
        return LeftOut.BUILD_ERROR if source.trajectory.build_error else LeftOut.NO_RECORDS
    # A format that needs the advantage writes it into a tensor of float32.
    has_advantage = source.advantage is not None and abs(source.advantage) <= _LARGEST_FLOAT32
    return LeftOut.NO_ADVANTAGE if format.shape.needs_advantage and not has_advantage else None
