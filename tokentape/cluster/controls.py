"""What a trainer or an administrator sets for all replicas while they run."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tokentape.capture_store.controls import WEIGHT_VERSION as WEIGHT_VERSION
from tokentape.capture_store.controls import pins_in_run, pins_of
from tokentape.engines.base import version_names
from tokentape.model import clock
from tokentape.model.jsonio import JsonObject, as_object, fields_set
from tokentape.protocols.base import OUTPUT_LIMITS, Wire

logger = logging.getLogger(__name__)

PAUSED = "paused"
PINS = "pins"
UPSTREAMS = "upstreams"

_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Pins(BaseModel):
    """Settings that replace the agent's own."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = Field(
        default=None, description="A cap: an agent that asks for less gets less."
    )


class Pause(NamedTuple):
    """It stays stored after it has expired, since nobody has then said which weights are loaded."""

    since: int | None = None
    expires_at: int | None = None
    leaves_calls: bool = False
    """Whether the weights may change under running calls."""

    @classmethod
    def stored(cls, value: Any) -> "Pause | None":
        """An earlier release has stored `true`."""
        return cls(**fields_set(as_object(value), *cls._fields)) if value else None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now()

    def to_json(self) -> JsonObject:
        times = {"since": self.since, "expires_at": self.expires_at}
        return {name: at and clock.to_iso(at) for name, at in times.items()}


class Controls:
    """This replica's copy of the pause, the weight version and the pinned settings."""

    def __init__(self, pins: JsonObject) -> None:
        self.in_flight = 0
        self.waiting: set[asyncio.Task[Any]] = set()
        """The calls that wait out a pause."""
        self.pause: Pause | None = None
        """The one that holds now."""
        self._server_pins = pins
        self._values: dict[str, Any] = {}
        self._open = asyncio.Event()
        self._open.set()
        self._expiry: asyncio.TimerHandle | None = None
        self._has_expired = False
        self._versions: list[str | None] = [None]
        """The version after each time that the weights may have changed."""

    @property
    def is_paused(self) -> bool:
        return self.pause is not None

    @property
    def updates(self) -> int:
        """How often the weights may have changed so far. A call notes this when it begins."""
        return len(self._versions) - 1

    def apply(self, name: str, value: Any) -> None:
        if name == PAUSED:
            self._set_pause(Pause.stored(value))
            return
        if value is None:
            self._values.pop(name, None)
        else:
            self._values[name] = value
        if name == WEIGHT_VERSION and value != self._versions[-1]:
            self._note_update()

    def _set_pause(self, pause: Pause | None) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._has_expired = False
        if pause is None:
            if self.pause:
                logger.info("The pause is over. Calls that waited: %d.", len(self.waiting))
            self._go_on()
        elif pause.has_expired:
            self._expire()
        else:
            times = pause.to_json()
            logger.info(
                "Paused%s: new calls wait until POST /api/v1/resume%s.",
                f" since {times['since']}" if pause.since else "",
                f", or until {times['expires_at']}" if pause.expires_at else "",
            )
            self.pause = pause
            self._open.clear()
            if pause.expires_at:
                seconds = (pause.expires_at - clock.now()) / clock.SECOND
                self._expiry = asyncio.get_running_loop().call_later(seconds, self._expire)

    def _expire(self) -> None:
        logger.warning(
            "A pause has expired, and calls go on. Unless the engine names its weights, they "
            "have no weight version until POST /api/v1/resume."
        )
        self._has_expired = True
        self._go_on()

    def _go_on(self) -> None:
        self.pause = None
        self._open.set()
        self._note_update()

    def _note_update(self) -> None:
        self._versions.append(None if self._has_expired else self._values.get(WEIGHT_VERSION))

    async def enter(self) -> None:
        """Wait out a pause, and count the call as running until `leave`."""
        await self.wait_out_pause()
        self.in_flight += 1

    def leave(self) -> None:
        self.in_flight -= 1

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Let no pause wait for a call that has entered, while it waits for the engine itself."""
        self.in_flight -= 1
        try:
            yield
        finally:
            self.in_flight += 1

    async def wait_out_pause(self) -> None:
        while self.is_paused and (task := asyncio.current_task()):
            self.waiting.add(task)
            try:
                await self._open.wait()
            finally:
                self.waiting.remove(task)

    def pins(self, name: str, run: str | None, wire: Wire, request: JsonObject) -> JsonObject:
        """Return the fields to set in a request that goes upstream in this protocol."""
        of_name = self._values.get(pins_of(name), {})
        own = self._values.get(pins_in_run(name, run), of_name)
        pins: JsonObject = self._server_pins | self._values.get(PINS, {}) | own
        if cap := pins.pop("max_tokens", None):
            pins |= _capped(wire, request, cap)
        return pins

    def versions(
        self,
        reported: list[JsonObject] | None,
        since: int,
        count: int | None,
        *,
        is_unsure: bool | None = None,
    ) -> list[JsonObject] | None:
        """Return the spans of `count` tokens, sampled since `updates` was `since`.

        What the engine has `reported` wins. Only it can know at which token the weights changed.
        `is_unsure` says that new weights may be loaded and not yet named. By default that is
        so during a pause that leaves calls running.
        """
        if is_unsure is None:
            is_unsure = bool(self.pause and self.pause.leaves_calls)
        names = [name for name, _ in groupby(self._versions[since:] + [None] * is_unsure)]
        if reported and any(version_names(reported)):
            may_have_changed = is_unsure or since < self.updates
            if reported[0].get("start") is not None or not may_have_changed:
                return reported
            # The engine has named only the last weights.
            last = reported[0].get("version")
            earlier = (names[: names.index(last)] if last in names else names[:-1]) or names[:1]
            return reported if earlier == [last] else [*_spans(earlier, None), *reported]
        return _spans(names, count) if any(names) else reported


def _spans(names: list[str | None], end: int | None) -> list[JsonObject]:
    spans: list[JsonObject] = [{"version": name, "start": None, "end": None} for name in names]
    spans[0]["start"], spans[-1]["end"] = 0, end
    return spans


def _capped(wire: Wire, request: JsonObject, cap: int) -> JsonObject:
    # The limit that the protocol reads is always set, so that naming another cannot lift the cap.
    own = wire.output_limit
    asked = fields_set(request, *OUTPUT_LIMITS)
    if wire.default_output_limit and own not in request:
        asked[own] = wire.default_output_limit
    return {
        name: min(limit, cap) if type(limit) is int and limit >= 0 else cap
        for name, limit in ({own: cap} | asked).items()
    }
