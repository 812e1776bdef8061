"""Choosing among upstreams."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence

from cachetools import LRUCache

from tokentape.cluster.controls import Controls
from tokentape.engines.registry import is_listed
from tokentape.model.jsonio import JsonObject
from tokentape.proxy.asgi import Headers, RefusalError
from tokentape.proxy.upstreams.upstream import Upstream

_MAX_REMEMBERED = 50_000
_HEALTH_SECONDS = 3.0
_SWEEP_SECONDS = 5.0


class Pool:
    def __init__(self, urls: Sequence[str], connect: Callable[[str], Upstream]) -> None:
        self._connect = connect
        self._upstreams = {upstream.name: upstream for upstream in map(connect, urls)}
        # Choices are remembered, so that adding an engine moves no running trajectory.
        self._homes: LRUCache[str, Upstream] = LRUCache(_MAX_REMEMBERED)

    @property
    def active(self) -> list[Upstream]:
        return [upstream for upstream in self._upstreams.values() if not upstream.is_drained]

    def configure(self, states: dict[str, str]) -> None:
        """Add or drain upstreams, as the admin API has stored them."""
        for url, state in states.items():
            upstream = self._connect(url)
            self._upstreams.setdefault(upstream.name, upstream).is_drained = state == "drained"

    def describe(self) -> list[JsonObject]:
        return [upstream.describe() for upstream in self._upstreams.values()]

    async def route(self, model: object, affinity: str, headers: Headers) -> list[Upstream]:
        """Return the upstreams to try, best first. Calls with one `affinity` go to one engine."""
        active = self.active
        if not active:
            raise RefusalError(503, "no_upstream", "Every upstream has been drained.")
        if len(active) == 1:
            await active[0].discovery.refresh(headers)
            self._homes[affinity] = active[0]
            return active
        await asyncio.gather(*(u.discovery.refresh(headers) for u in active if u.is_healthy))
        # SGLang answers to any name, so an engine that lacks the model must never stand in.
        serving = [upstream for upstream in active if is_listed(model, upstream.discovery.models)]
        serving = (
            serving or [upstream for upstream in active if not upstream.discovery.models] or active
        )
        home = self._homes.get(affinity)

        def rank(upstream: Upstream) -> tuple[bool, bool, bytes]:
            # Replicas agree on this order without talking to each other.
            score = hashlib.blake2b(f"{affinity} {upstream.name}".encode(), digest_size=8).digest()
            return upstream.is_healthy, upstream is home, score

        ranked = sorted(serving, key=rank, reverse=True)
        self._homes[affinity] = ranked[0]
        return ranked

    async def watch(self, controls: Controls, limit: float) -> None:
        await asyncio.gather(self._watch_health(), self._watch_silence(controls, limit))

    async def _watch_silence(self, controls: Controls, limit: float) -> None:
        """One sweep serves all calls. A timer for each would have to be moved for every event."""
        seconds = min(_SWEEP_SECONDS, limit / 20)
        while True:
            await asyncio.sleep(seconds)
            # An engine may hold the calls that a pause has left to it.
            if not (controls.pause and controls.pause.leaves_calls):
                for upstream in self._upstreams.values():
                    upstream.count_silence(seconds, limit)

    async def _watch_health(self) -> None:
        """Keep asking upstreams how they are, while there is a choice or one has yet to start."""
        await asyncio.gather(*(upstream.discovery.refresh([]) for upstream in self.active))
        while True:
            if len(active := self.active) > 1:
                await asyncio.gather(*(upstream.check_health() for upstream in active))
            elif active and active[0].discovery.may_be_starting:
                await active[0].discovery.refresh([])
            await asyncio.sleep(_HEALTH_SECONDS)

    async def close(self) -> None:
        for upstream in self._upstreams.values():
            await upstream.close()
