"""Saying why a history parted from the earlier ones.

Ids give the place. The requests give the cause, which is advice and never affects a token.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import (
    SYSTEM_ROLES,
    THINK_END,
    answer_of,
    call_signature,
    calls_of,
    reasoning_of,
    text_of,
)
from tokentape.model.split import SplitKind, SplitReason
from tokentape.protocols.completions import prompts_of
from tokentape.tokenization.histories.tree import History, Turn

_TEMPLATE_SETTINGS = ("chat_template", "chat_template_kwargs", "reasoning_effort")


def split_reasons(turns: list[Turn], histories: list[History]) -> list[SplitReason | None]:
    homes = {turn: h for h in histories for turn in h.turns[h.first_own :]}
    positions = {turn: position for position, turn in enumerate(turns)}
    longest = list(accumulate((turn.length for turn in turns), max))
    reasons: list[SplitReason | None] = []
    for history in histories:
        turn = history.turns[history.first_own]
        if not positions[turn]:
            reasons.append(None)
            continue
        closest, token = _closest(turns, positions[turn], longest)
        reasons.append(SplitReason(split_cause(closest, turn, token), token, homes[closest].id))
    return reasons


def _closest(turns: Sequence[Turn], position: int, longest: Sequence[int]) -> tuple[Turn, int]:
    """Return the latest of the earlier turns that share the most ids with one, and how many.

    `longest` has the greatest length up to each position.
    """
    turn, best, most = turns[position], turns[position - 1], -1
    for at in reversed(range(position)):
        if longest[at] <= most:
            break
        other = turns[at]
        if other.length > most and other.exchange.model == turn.exchange.model:
            shared = shared_prefix_length(other.prompt, turn.prompt)
            if shared == len(other.prompt):
                is_redraw = shared == len(turn.prompt)
                rest = turn.output if is_redraw else turn.prompt[shared:]
                shared += shared_prefix_length(other.output, rest)
            if shared > most:
                best, most = other, shared
    return best, max(most, 0)


def split_cause(before: Turn, turn: Turn, token: int) -> SplitKind:
    if before.exchange.model != turn.exchange.model:
        return SplitKind.MODEL_CHANGED
    if before.exchange is turn.exchange and turn.exchange.protocol is not Protocol.RESPONSES:
        return SplitKind.CHOICE
    if len(before.prompt) == len(turn.prompt) <= token:
        return SplitKind.RETRY
    if Protocol.COMPLETIONS in (before.exchange.protocol, turn.exchange.protocol):
        cause = _completions_cause(before, turn)
    else:
        cause = _chat_cause(before, turn, token)
    is_branch = cause is SplitKind.CONTEXT_EDITED and turn.parent is not None
    return SplitKind.BRANCH if is_branch or token >= before.length else cause


def _completions_cause(before: Turn, turn: Turn) -> SplitKind:
    old, new = (_prompt(side) for side in (before, turn))
    if not (isinstance(old, str) and isinstance(new, str)):
        return SplitKind.CONTEXT_EDITED
    if new.startswith(old + text_of(before.generation.message)):
        return _unchanged_reply_cause(before)
    return SplitKind.REPLY_EDITED if new.startswith(old) else SplitKind.CONTEXT_EDITED


def _chat_cause(before: Turn, turn: Turn, token: int) -> SplitKind:
    old, new = before.source.chat_request, turn.source.chat_request
    sent, resent = objects(old.get("messages")), objects(new.get("messages"))
    if _system_text(sent) != _system_text(resent) or _tools(old) != _tools(new):
        if not _shares_a_turn(sent, resent):
            return SplitKind.NEW_CONVERSATION
        same_tools = _tools(old) == _tools(new)
        return SplitKind.SYSTEM_CHANGED if same_tools else SplitKind.TOOLS_CHANGED
    if any(old.get(name) != new.get(name) for name in _TEMPLATE_SETTINGS):
        return SplitKind.TEMPLATE_CHANGED
    pairs = () if sent == resent[: len(sent)] else zip(sent, resent, strict=False)
    if len(resent) <= len(sent) or any(a != b and _gist(a) != _gist(b) for a, b in pairs):
        is_related = any(message.get("role") == "assistant" for message in resent)
        is_related = is_related or _shares_a_turn(sent, resent)
        return SplitKind.CONTEXT_EDITED if is_related else SplitKind.NEW_CONVERSATION
    if token < len(before.prompt):
        had_reasoning = any(map(_has_reasoning, [*sent, before.generation.message]))
        return SplitKind.REASONING_DROPPED if had_reasoning else SplitKind.PROMPT_RERENDERED
    return _reply_cause(before, resent[len(sent)], token)


def _reply_cause(before: Turn, echo: JsonObject, token: int) -> SplitKind:
    reply = before.generation.message
    if echo.get("role") != "assistant":
        return SplitKind.CONTEXT_EDITED
    if _gist(reply) != _gist(echo):
        return SplitKind.REPLY_EDITED
    # Parting at the first sampled token means that the template left out the opening tag.
    if _has_reasoning(reply) and (not _has_reasoning(echo) or token == len(before.prompt)):
        return SplitKind.REASONING_DROPPED
    if _arguments(reply) != _arguments(echo):
        return SplitKind.ARGUMENTS_REWRITTEN
    if answer_of(reply) != answer_of(echo):
        return SplitKind.REPLY_EDITED
    return _unchanged_reply_cause(before)


def _unchanged_reply_cause(before: Turn) -> SplitKind:
    is_cut = isinstance(before.generation.stop_reason, str)
    return SplitKind.STOP_STRING if is_cut else SplitKind.REPLY_RETOKENIZED


def _prompt(turn: Turn) -> Any:
    return prompts_of(turn.exchange.chat_request)[turn.generation.prompt_index]


def _tools(request: JsonObject) -> str:
    """Key order reaches the prompt, so it counts as a change."""
    return repr(request.get("tools") or None)


def _system_text(messages: list[JsonObject]) -> list[str]:
    return [text_of(m) for m in messages[:1] if m.get("role") in SYSTEM_ROLES]


def _shares_a_turn(sent: list[JsonObject], resent: list[JsonObject]) -> bool:
    opening = next((_gist(message) for message in sent if message.get("role") == "user"), None)
    return any(_gist(message) == opening for message in resent)


def _gist(message: JsonObject) -> tuple[Any, str, list[str]]:
    """A message without its reasoning, its arguments and the whitespace around it."""
    names = [call_signature(call).partition(" ")[0] for call in calls_of(message)]
    return message.get("role"), answer_of(message).strip(), names


def _has_reasoning(message: JsonObject) -> bool:
    return bool(reasoning_of(message).strip()) or THINK_END in text_of(message)


def _arguments(message: JsonObject) -> list[Any]:
    return [as_object(call.get("function")).get("arguments") for call in calls_of(message)]
