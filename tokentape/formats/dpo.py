"""Preference pairs in TRL's conversational shape.

A row is that of its rejected rollout, beside the best one of its group that has the same prompt.
So a group of n gives at most n - 1 rows, and a trajectory at most one.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from tokentape.formats.openai_chat import conversations, why_not_text
from tokentape.formats.selection import LeftOut, Material, TrajectoryData, Wanted
from tokentape.formats.trl_chat import for_templates, template_columns
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import (
    reasoning_key,
    said_key,
)

_BESIDE = (LeftOut.SIDE_CALL, LeftOut.REPLACED_RETRY)
"""A rollout is whole without these."""


@dataclass(frozen=True, slots=True)
class _Rollout:
    id: str
    reward: float
    is_cut_short: bool
    model: str | None
    context: JsonObject
    """The prompt, and all else that it is rendered from."""
    completion: list[JsonObject]
    prompt_key: bytes
    reply_key: bytes


@dataclass(slots=True)
class _Rivals:
    """The rollouts of a group that share one prompt."""

    best: _Rollout | None = None
    """Never one that was cut short, since a trainer would close it with a stop token."""
    others: dict[str, tuple[float, bytes]] = field(default_factory=dict)
    """The reward and the replies of each, the best too."""


def dpo_rows(given: Material) -> list[JsonObject]:
    found: list[JsonObject] | LeftOut = LeftOut.NO_GROUP
    if members := given.source.members:
        own = _rollout(given.source, given.wanted)
        found = own if isinstance(own, LeftOut) else _pair(own, _rivals(given, members, own))
    if isinstance(found, LeftOut):
        given.left_out[found] += 1
        return []
    return found


def _pair(own: _Rollout, rivals: _Rivals) -> list[JsonObject] | LeftOut:
    best, others = rivals.best, [other for name, other in rivals.others.items() if name != own.id]
    if best and best.id != own.id and best.reward > own.reward:
        if best.reply_key == own.reply_key:
            return LeftOut.SAME_REPLIES
        pair = {"chosen": best.completion, "rejected": own.completion}
        names = {"chosen_trajectory_id": best.id, "chosen_reward": best.reward}
        return [own.context | pair | names | {"model": own.model}]
    if not others:
        return LeftOut.OTHER_PROMPT
    if best and best.id == own.id and (worse := {k for reward, k in others if reward < own.reward}):
        return [] if worse - {own.reply_key} else LeftOut.SAME_REPLIES
    is_equal = any(reward == own.reward for reward, _ in others)
    return LeftOut.EQUAL_REWARDS if is_equal else LeftOut.CUT_SHORT


def _rivals(
    given: Material, members: Callable[[], Iterable[TrajectoryData]], own: _Rollout
) -> _Rivals:
    info = given.source.trajectory
    if (by_prompt := given.groups.get((info.run, info.group))) is None:
        by_prompt = {}
        for member in members():
            if not isinstance(rollout := _rollout(member, given.wanted), LeftOut):
                rivals = by_prompt.setdefault(rollout.prompt_key, _Rivals())
                rivals.others[rollout.id] = rollout.reward, rollout.reply_key
                is_better = rivals.best is None or rollout.reward > rivals.best.reward
                if is_better and not rollout.is_cut_short:
                    rivals.best = rollout
        given.groups[info.run, info.group] = by_prompt
    found: _Rivals = by_prompt.get(own.prompt_key, _Rivals())
    return found


def _rollout(source: TrajectoryData, wanted: Wanted) -> _Rollout | LeftOut:
    info, left_out = source.trajectory, Counter[LeftOut]()
    if info.reward is None:
        return LeftOut.NO_REWARD
    if info.has_gap or info.set_aside:
        return LeftOut.GAP if info.has_gap else LeftOut.SET_ASIDE
    found = list(conversations(source, wanted, left_out))
    if reason := next((why for why in left_out if why not in _BESIDE or not found), None):
        return reason
    if len(found) > 1:
        return LeftOut.SEVERAL_CONVERSATIONS
    (conversation,) = found
    if reason := why_not_text(conversation):
        return reason
    last, messages, trained = for_templates(conversation)
    if not (start := min(trained, default=0)):
        return LeftOut.NO_LOSS
    context = {"prompt": messages[:start]} | template_columns(last)
    replies = [message for message in messages[start:] if message["role"] == "assistant"]
    is_cut = any(sample.generation.is_cut_short for sample in trained.values())
    return _Rollout(
        info.id,
        info.reward,
        is_cut or bool(info.truncated),
        last.exchange.model,
        context,
        messages[start:],
        _digest(context),
        _digest([(said_key(m), reasoning_key(m)) for m in replies]),
    )


def _digest(value: Any) -> bytes:
    return sha256(json.dumps(value, sort_keys=True).encode()).digest()
