"""Saying why a history parted from the earlier ones, and what would keep them together.

Ids give the place. The messages give the cause, which is advice and never affects a token.
"""

from functools import partial
from itertools import accumulate

from tokentape.engines.continuation import Miss, is_finished, media_obstacle, takes_ids
from tokentape.engines.samples import Sample
from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import IMAGES_NOTE, PRESERVE_NOTE
from tokentape.model.images import Medium, media_of, shared_with_media
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import (
    SYSTEM_ROLES,
    Strictness,
    calls_of,
    is_copy,
    message_key,
    names_called,
    reasoning_in,
    text_of,
)
from tokentape.model.record import RecordImage
from tokentape.model.split import Remedy, SplitKind, SplitReason
from tokentape.tokenization.histories.nodes import Node, fork
from tokentape.tokenization.histories.tree import Tree, Turn, media_before, template_of, tools_of
from tokentape.tokenization.templates.patches import preserves

_Cause = tuple[SplitKind, Remedy | None]


class Splits:
    """Takes each turn, with the ids that it has in its record, and that record's id.

    `images` has each record's, by its id. `defaults` are the server's template arguments.
    """

    def __init__(
        self,
        tree: Tree,
        record_ids: dict[Turn, str],
        images: dict[str, list[RecordImage]],
        defaults: JsonObject | None,
    ) -> None:
        self._images, self._defaults = images, defaults
        self._tree = tree
        self._record_ids = record_ids
        by_sample = {turn.sample: turn for turn in record_ids}
        self._turns = [by_sample[sample] for sample in tree.turns if sample in by_sample]
        self._positions = {turn.sample: at for at, turn in enumerate(self._turns)}
        self._longest = list(accumulate((turn.length for turn in self._turns), max))
        self._has_images: dict[Node, bool] = {}
        """For each message up to which ids can be sent, whether an image stands before its end."""

    def reason(self, first_own: Sample) -> SplitReason | None:
        if not (position := self._positions[first_own]):
            return None
        closest, token = self._closest(position)
        kind, remedy = self._cause(closest, self._turns[position], token)
        return SplitReason(kind, token, self._record_ids[closest], remedy)

    def _cause(self, closest: Turn, turn: Turn, token: int) -> _Cause:
        if closest.exchange.model != turn.exchange.model:
            return SplitKind.MODEL_CHANGED, None
        if closest.exchange is turn.exchange and not turn.sample.is_chained:
            return SplitKind.CHOICE, None
        if len(closest.prompt) == len(turn.prompt) <= token and closest.media == turn.media:
            return SplitKind.RETRY, None
        if closest.sample.is_raw or turn.sample.is_raw:
            return _raw_cause(closest, turn, token), None
        # The cause lies between it and the reply that it went on from, which need not be closest.
        node = self._tree.nodes[turn.sample]
        previous = node.previous.sample if node.previous else turn.parent and turn.parent.sample
        before = self._turns[self._positions[previous]] if previous in self._positions else closest
        if before.exchange.model != turn.exchange.model:
            before = closest
        parted = token if before is closest else self._shared_length(before, turn)
        has_sibling = (
            node.last_reply and self._tree.nodes[closest.sample].last_reply is node.last_reply
        )
        if (turn.parent and parted >= before.length) or (has_sibling and token > parted):
            return SplitKind.TOKEN_IDS_MISSING if self._is_skipped(node) else SplitKind.BRANCH, None
        return self._chat_cause(before, turn, parted)

    def _is_skipped(self, reply: Node) -> bool:
        """Whether a turn has no ids, and its parent's record goes on through it all the same."""
        turn = self._tree.turns[reply.sample]
        exact = (t for t in self._tree.turns.values() if t.length and t.parent is turn.parent)
        has_none = turn.parent is not None and not turn.length
        return has_none and any(reply in self._tree.nodes[t.sample].ancestors() for t in exact)

    def _chat_cause(self, before: Turn, turn: Turn, token: int) -> _Cause:
        old, new = before.sample, turn.sample
        node, reply = self._tree.nodes[new], self._tree.nodes[old]
        ours, theirs = fork(node, reply)
        same_tools = tools_of(old) == tools_of(new)
        if not same_tools or _system_text(old) != _system_text(new):
            if not (node.previous or _shares_a_task(old, new)):
                return SplitKind.NEW_CONVERSATION, None
            return SplitKind.SYSTEM_CHANGED if same_tools else SplitKind.TOOLS_CHANGED, None
        if template_of(old) != template_of(new):
            return SplitKind.TEMPLATE_CHANGED, None
        if of_images := _images_cause(before, turn, theirs, holds_a_reply=bool(node.last_reply)):
            return of_images, None
        if ours is None or theirs is None:  # The messages only grew.
            echo = as_object(new.messages[old.message_index])
            kind, sent = _grown_cause(before, echo, token), new.messages[: old.message_index]
            pairs = [] if sent == old.messages else zip(sent, old.messages, strict=False)
            is_known = all(
                is_copy(as_object(one), as_object(other), Strictness.ANSWER)
                for one, other in [*pairs, (echo, old.reply)]
            )
            return kind, self._remedy(old, node, kind) if is_known else None
        if ours.reply is None or ours.reply is not theirs.reply:
            holds_a_reply = any(above.key.role == "assistant" for above in node.ancestors())
            is_related = holds_a_reply or _shares_a_task(old, new)
            return SplitKind.CONTEXT_EDITED if is_related else SplitKind.NEW_CONVERSATION, None
        if not _differ_only_in_arguments(ours.message, theirs.message):
            return SplitKind.REPLY_EDITED, None
        rest = zip(
            new.messages[ours.depth :], [*old.messages, old.reply][ours.depth :], strict=False
        )
        restores = all(_is_restorable(as_object(sent), as_object(was)) for sent, was in rest)
        kind = SplitKind.ARGUMENTS_REWRITTEN
        return kind, self._remedy(old, node, kind, restores=True) if restores else None

    def _remedy(
        self, old: Sample, node: Node, kind: SplitKind, *, restores: bool = False
    ) -> Remedy | None:
        """Name only an option that was off, and under which a reply would have extended `old`."""
        new = node.sample
        if note := as_object(new.exchange.notes.get(PRESERVE_NOTE)):
            is_edit = note.get("reason") in (Miss.REPLY_EDITED, Miss.NO_MATCH)
            if not (restores and is_edit) or note.get("restore_tool_calls"):
                return Remedy.READ_THE_NOTE
        # Reasoning is kept also where the request let the engine hide further calls.
        asked = {} if kind is SplitKind.REASONING_DROPPED else old.chat_request
        would_continue = (
            old.generation.has_exact_ids
            and new.was_served_as_chat
            and is_finished(old.generation, asked)
            and preserves(new.engine.preprocessing.arguments_over(self._defaults, new.chat_request))
            and self._takes_ids(node)
        )
        if not would_continue:
            return Remedy.READ_THE_NOTE if note else None
        if node.parent and self._has_images[node.parent] and IMAGES_NOTE not in new.exchange.notes:
            # Only the token route takes ids beside images, and this call did not go that way.
            if note:
                return Remedy.READ_THE_NOTE
            return None if restores else Remedy.PRESERVE_OVER_TOKENS
        if restores:
            return Remedy.RESTORE_TOOL_CALLS if note else Remedy.PRESERVE_AND_RESTORE
        return Remedy.PRESERVE_HISTORY

    def _takes_ids(self, reply: Node) -> bool:
        """Look at each message once, however many records it is in."""
        unseen, has_images = [], False
        for node in reply.ancestors():
            if node in self._has_images:
                has_images = self._has_images[node]
                break
            unseen.append(node)
        messages = [node.message for node in unseen] or [{}]
        sample = reply.sample
        request = sample.chat_request | {"messages": messages}
        if media_obstacle(sample.engine, request) or not takes_ids(sample.engine, request):
            return False
        for node in reversed(unseen):
            has_images = self._has_images[node] = has_images or bool(media_of([node.message]))
        return True

    def _closest(self, position: int) -> tuple[Turn, int]:
        """Return the latest of the earlier turns that share the most with one, and how much."""
        turns = self._turns
        turn, best, most = turns[position], turns[position - 1], -1
        for at in reversed(range(position)):
            if self._longest[at] <= most:
                break
            other = turns[at]
            is_rival = other.length > most and other.exchange.model == turn.exchange.model
            if is_rival and (shared := self._shared_length(other, turn)) > most:
                best, most = other, shared
        return best, max(most, 0)

    def _shared_length(self, earlier: Turn, turn: Turn) -> int:
        """Return how many tokens two turns share, with the same images behind them."""
        start_of = partial(self._start_of, turn)
        return shared_with_media(_shared_ids(earlier, turn), earlier.media, turn.media, start_of)

    def _start_of(self, turn: Turn, medium: int) -> int:
        images = self._images[self._record_ids[turn]][medium:]
        if images and images[0].start is not None:
            return images[0].start
        before = turn.parent  # Without its range, it is only known to follow this turn.
        while before and len(before.media) > medium:
            before = before.parent
        return before.length if before else 0


def _shared_ids(earlier: Turn, turn: Turn) -> int:
    shared = shared_prefix_length(earlier.prompt, turn.prompt)
    if shared < len(earlier.prompt):
        return shared
    rest = turn.output if shared == len(turn.prompt) else turn.prompt[shared:]
    return shared + shared_prefix_length(earlier.output, rest)


def _images_cause(
    before: Turn, turn: Turn, lost: Node | None, *, holds_a_reply: bool
) -> SplitKind | None:
    """`lost` is the first of the earlier turn's messages that the later one lacks."""
    old, new = before.media, media_before(turn, before)
    if lost is None:
        return SplitKind.IMAGES_CHANGED if old != new else None
    own = [medium for medium in old if medium.message == lost.depth]
    now = [medium for medium in new if medium.message == lost.depth]
    if own == now or not (holds_a_reply or _words(before.sample) == _words(turn.sample)):
        return None
    if len(now) < len(own) or not _sources(now).isdisjoint(_sources(old) - _sources(own)):
        return SplitKind.IMAGES_DROPPED
    return SplitKind.IMAGES_CHANGED if own else None


def _sources(media: list[Medium]) -> set[str | None]:
    return {medium.url for medium in media}


def _words(sample: Sample) -> list[object]:
    """Return the text of what was asked first, without its images."""
    task = next((m for m in map(as_object, sample.messages) if m.get("role") == "user"), {})
    return [part["text"] for part in objects(task.get("content")) if "text" in part]


def _raw_cause(before: Turn, turn: Turn, token: int) -> SplitKind:
    old, new = (side.sample.raw_prompt for side in (before, turn))
    if token >= before.length:
        return SplitKind.BRANCH
    if isinstance(old, str) and isinstance(new, str) and new.startswith(old):
        is_unchanged = new.startswith(text_of(before.sample.reply), len(old))
        return _unchanged_cause(before) if is_unchanged else SplitKind.REPLY_EDITED
    # A branch leaves the replies after it behind, where an edit keeps them.
    said = before.output[: -before.sample.generation.stop_tokens or None]
    is_branch = turn.parent and said.tobytes() not in turn.prompt[token:].tobytes()
    return SplitKind.BRANCH if is_branch else SplitKind.CONTEXT_EDITED


def _grown_cause(before: Turn, echo: JsonObject, token: int) -> SplitKind:
    reply = before.sample.reply
    if token < len(before.prompt):
        had_reasoning = any(reasoning_in(as_object(m)) for m in [reply, *before.sample.messages])
        return SplitKind.REASONING_DROPPED if had_reasoning else SplitKind.PROMPT_RERENDERED
    # Parting at the first sampled token means that the template left out the opening tag.
    if reasoning_in(reply) and (not reasoning_in(echo) or token == len(before.prompt)):
        return SplitKind.REASONING_DROPPED
    sampled, sent = (message_key(message, Strictness.VERBATIM) for message in (reply, echo))
    if [call for _, call in sampled.calls] != [call for _, call in sent.calls]:
        return SplitKind.ARGUMENTS_REWRITTEN
    # Clients send blank text beside a tool call back as null.
    if sampled.calls != sent.calls or (sampled.text != sent.text and sampled.text.strip()):
        return SplitKind.REPLY_EDITED
    return SplitKind.TOKEN_IDS_MISSING if token >= before.length else _unchanged_cause(before)


def _unchanged_cause(before: Turn) -> SplitKind:
    is_cut = isinstance(before.sample.generation.stop_reason, str)
    return SplitKind.STOP_STRING if is_cut else SplitKind.REPLY_RETOKENIZED


def _differ_only_in_arguments(sent: JsonObject, original: JsonObject) -> bool:
    restored = sent | {"tool_calls": calls_of(original)}
    same_names = names_called(sent) == names_called(original)
    return same_names and is_copy(restored, original, Strictness.CONTENT)


def _is_restorable(sent: JsonObject, original: JsonObject) -> bool:
    ours, theirs = ([call.get("id") for call in calls_of(m)] for m in (sent, original))
    return ours == theirs and all(ours) and _differ_only_in_arguments(sent, original)


def _system_text(sample: Sample) -> list[str]:
    first = map(as_object, sample.messages[:1])
    return [text_of(message) for message in first if message.get("role") in SYSTEM_ROLES]


def _shares_a_task(old: Sample, new: Sample) -> bool:
    sent, resent = (
        (message_key(as_object(m), Strictness.CONTENT) for m in side.messages)
        for side in (old, new)
    )
    task = next((key for key in sent if key.role == "user"), None)
    return task is not None and task in resent
