"""Asking for the routed experts of new tokens only. A record joins them to the earlier ones."""

import hashlib
from collections import deque
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from tokentape.engines.base import Extras
from tokentape.engines.samples import media_in
from tokentape.engines.sampling import sampled_model
from tokentape.engines.token_calls import ABORT, Output, TokenCall, pack
from tokentape.model.exchange import Experts, TokenIds
from tokentape.model.jsonio import JsonObject

_TRAJECTORIES_KEPT, _TURNS_KEPT = 50_000, 8


class _Turn(NamedTuple):
    """A prompt with its reply, whose routing has been captured."""

    length: int
    digest: bytes
    images: int
    image_tokens: int
    """Which `length` does not count."""


class RoutedTurns:
    def __init__(self) -> None:
        self._turns: LRUCache[tuple[str, str], deque[_Turn]] = LRUCache(_TRAJECTORIES_KEPT)

    def routing(
        self, trajectory_id: str, request: JsonObject, prompt: TokenIds, extras: Extras
    ) -> "Routing":
        """A turn is of use only if its record goes on, with the same model and the same media."""
        key, media = (trajectory_id, str(sampled_model(request))), media_in(request, request)
        images = tuple(hash((m.url, repr(m._replace(url=None)))) for m in media)
        turns = self._turns.setdefault(key, deque(maxlen=_TURNS_KEPT))
        longest_first = sorted(turns, reverse=True)
        begun = (
            t for t in longest_first if _digest(prompt[: t.length], images[: t.images]) == t.digest
        )
        return Routing(turns, next(begun, None), images, extras)


class Routing(NamedTuple):
    """That of one call."""

    turns: deque[_Turn]
    earlier: _Turn | None
    images: tuple[int, ...]
    extras: Extras

    @property
    def first(self) -> int:
        """A reply's last token is routed only once something follows it."""
        return self.earlier.length + self.earlier.image_tokens - 1 if self.earlier else 0

    def evidence(self, call: TokenCall, output: Output) -> JsonObject:
        """Raise ValueError if the engine's rows do not fit."""
        rows = output.routed_experts
        if not isinstance(rows, np.ndarray):
            if not rows:
                return {}
            rows = self.rows(call, output)
        if output.finish_reason != ABORT:
            ids = np.concatenate([call.order.prompt, output.ids], dtype=np.int32)
            images = self.images
            self.turns.append(_Turn(len(ids), _digest(ids, images), len(images), call.image_tokens))
        return {"routed_experts": pack(rows), "first_routed": self.first}

    def rows(self, call: TokenCall, output: Output) -> Experts:
        """Decode those that a call has asked for, or raise ValueError."""
        if not isinstance(output.routed_experts, str):
            raise ValueError("there are no routed experts")
        total = call.prompt_length + len(output.ids) - 1
        count = total - (call.order.experts_from or 0)
        shape = (self.extras.expert_layers, self.extras.experts_per_token)
        rows = call.decode_experts(output.routed_experts, *shape)
        # An older release sends them all, whatever it is asked.
        if rows.ndim != 3 or len(rows) not in (count, total):
            raise ValueError("the routed experts are not those of these tokens")
        return rows[-count:].astype(np.int16)


def _digest(ids: TokenIds, images: tuple[int, ...]) -> bytes:
    return hashlib.blake2b(b"%d %b" % (hash(images), ids.tobytes()), digest_size=16).digest()
