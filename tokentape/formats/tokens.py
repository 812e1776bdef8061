"""The shapes of the trainers that take token ids. Each makes one row of one record."""

import hashlib
from collections.abc import Callable, Iterator
from itertools import accumulate, chain

import numpy as np

from tokentape.engines.base import version_names
from tokentape.formats.selection import Material, Takes, TrajectoryData
from tokentape.model import clock, jsonio
from tokentape.model.exchange import NATURAL_FINISHES
from tokentape.model.fields import Fields
from tokentape.model.jsonio import JsonObject
from tokentape.model.record import Record, TokenFlag, imitation_mask

_IGNORED_LABEL = -100
_TURN = Fields("exchange_id start end reward metadata")


class _Sequence:
    """A record as RL trainers see it: a prompt that ends at the first loss token, and the rest."""

    def __init__(self, record: Record) -> None:
        self.ids, self.mask = record.token_ids, record.loss_mask
        # Trainers multiply by the mask, and NaN times 0 would still be NaN.
        self.logprobs = np.where(self.mask, record.logprobs, 0.0)
        self.start = int(self.mask.argmax())
        self._record = record

    def sampling_mask(self) -> list[list[int]] | None:
        """A token that was not sampled stands alone in its row, which makes its ratio 1."""
        if (sampled := self._record.sampling_mask) is None:
            return None
        places = np.flatnonzero(self._record.flags & TokenFlag.SAMPLED.value).tolist()
        rows = dict(zip(places, sampled, strict=True))
        rest = enumerate(self.ids[self.start :].tolist(), self.start)
        return [rows[at] if self.mask[at] else [token] for at, token in rest]


def each_record(
    shape: Callable[[Record, TrajectoryData], JsonObject],
) -> Callable[[Material], Iterator[JsonObject]]:
    """Return what makes a row of each record: the trainer's own columns, and the common ones."""
    return lambda given: (
        _common(record, given) | shape(record, given.source) | given.images_of(record)
        for record in given.records
    )


def whole_records(given: Material) -> Iterator[JsonObject]:
    return (record.to_json() | given.images_of(record) for record in given.records)


def _common(record: Record, given: Material) -> JsonObject:
    row: JsonObject = {
        "id": record.id,
        "model": record.model,
        "record_count": record.record_count,
        "truncated": given.source.trajectory.truncated,
        "trajectory_metrics": record.metrics,
        "trajectory_metadata": record.metadata,
        "turn_rewards": [
            _TURN.dump(g)
            for g in record.generations
            if g.trained and (g.reward is not None or g.metadata)
        ],
    }
    if given.wanted.takes is Takes.ON_POLICY:
        row |= _policy(record)
    row |= dict.fromkeys(("top_token_ids", "top_logprobs"))
    if record.top_token_ids is not None and record.top_logprobs is not None:
        trained = record.loss_mask[record.flags & TokenFlag.SAMPLED.value != 0] == 1
        row["top_token_ids"] = record.top_token_ids[trained]
        row["top_logprobs"] = record.top_logprobs[trained]
    return row


def _policy(record: Record) -> JsonObject:
    """What a trainer needs to tell how far off-policy the row's trained tokens are."""
    trained = [generation for generation in record.generations if generation.trained]
    versions = [name for g in trained for name in version_names(g.weight_versions)]
    modes = {generation.logprobs_mode for generation in trained}
    settings = {jsonio.dumps(generation.sampling): generation.sampling for generation in trained}
    return {
        "weight_versions": list(dict.fromkeys(versions)) if any(versions) else [],
        "logprobs_mode": modes.pop() if len(modes) == 1 else "unknown",
        "sampling": list(settings.values()),
    }


def trl_sft(record: Record, _: TrajectoryData) -> JsonObject:
    labels = np.where(imitation_mask(record), record.token_ids, _IGNORED_LABEL)
    return {"input_ids": record.token_ids, "labels": labels}


def trl_grpo(record: Record, _: TrajectoryData) -> JsonObject:
    whole = _Sequence(record)
    return {
        "prompt_ids": whole.ids[: whole.start],
        "completion_ids": whole.ids[whole.start :],
        "logprobs": whole.logprobs[whole.start :],
        "env_mask": whole.mask[whole.start :],
        "sampling_mask": whole.sampling_mask(),
    }


def verl(record: Record, source: TrajectoryData) -> JsonObject:
    whole = _Sequence(record)
    calls = [source.exchanges[generation.exchange_id] for generation in record.generations]
    seconds = sum(call.ended_at - call.started_at for call in calls) / clock.SECOND
    return {
        "prompt_ids": whole.ids[: whole.start],
        "response_ids": whole.ids[whole.start :],
        "response_mask": whole.mask[whole.start :],
        "response_logprobs": whole.logprobs[whole.start :],
        "reward_score": source.trajectory.reward,
        "num_turns": 2 * len(calls),
        "metrics": {"generate_sequences": seconds},
        "routed_experts": record.routed_experts,
    }


def _has_ended(record: Record) -> bool:
    """The engine's word is not enough: it or the tokenizer must know the last id for a stop."""
    is_natural = record.generations[-1].finish_reason in NATURAL_FINISHES
    return is_natural and bool(record.flags[-1] & TokenFlag.STOP.value)


def slime(record: Record, source: TrajectoryData) -> JsonObject:
    whole, info = _Sequence(record), source.trajectory
    kept = whole.sampling_mask()
    return {
        "tokens": whole.ids,
        "response_length": len(whole.ids) - whole.start,
        "loss_mask": whole.mask[whole.start :],
        "rollout_log_probs": whole.logprobs[whole.start :],
        "status": "completed" if _has_ended(record) else "truncated",
        "index": _number(record.id),
        "rollout_id": _number(info.id),
        "group_index": _number(info.run, info.group) if info.group else _number(info.id),
        "rollout_routed_experts": record.routed_experts,
        "rollout_top_p_token_ids": kept and list(chain.from_iterable(kept)),
        "rollout_top_p_token_offsets": kept and [0, *accumulate(map(len, kept))],
    }


def tinker(record: Record, source: TrajectoryData) -> JsonObject:
    """Position i of the loss's inputs is about the token that follows input i."""
    whole = _Sequence(record)
    advantages = np.where(whole.mask, source.advantage or 0.0, 0.0)

    def shifted(values: np.ndarray, dtype: str) -> JsonObject:
        return {"data": values[1:].astype(dtype), "dtype": dtype, "shape": [len(values) - 1]}

    return {
        "model_input": {"chunks": [{"type": "encoded_text", "tokens": whole.ids[:-1]}]},
        "loss_fn_inputs": {
            "target_tokens": shifted(whole.ids, "int64"),
            "logprobs": shifted(whole.logprobs, "float32"),
            "advantages": shifted(advantages, "float32"),
        },
    }


def _number(*names: str | None) -> int:
    """slime wants integers. These are the same in every export, and exact as a double."""
    return int.from_bytes(hashlib.blake2b(jsonio.dumps(names), digest_size=8).digest()) >> 11
