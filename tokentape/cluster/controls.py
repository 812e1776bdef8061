"""What a trainer or an administrator sets for all replicas while they run."""

import asyncio
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tokentape.capture_store.controls import pins_of
from tokentape.model.exchange import Generation
from tokentape.model.jsonio import JsonObject, fields_set
from tokentape.model.names import id_in_run
from tokentape.protocols.base import OUTPUT_LIMITS, Wire

PAUSED = "paused"
WEIGHT_VERSION = "weight_version"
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


class Controls:
    """This replica's copy of the pause, the weight version and the pinned settings."""

    def __init__(self, pins: JsonObject) -> None:
        self.in_flight = 0
        self.waiting: set[asyncio.Task[Any]] = set()
        """The calls that wait out a pause."""
        self._server_pins = pins
        self._values: dict[str, Any] = {}
        self._open = asyncio.Event()
        self._open.set()

    @property
    def is_paused(self) -> bool:
        return not self._open.is_set()

    @property
    def weight_version(self) -> str | None:
        return self._values.get(WEIGHT_VERSION)

    def apply(self, name: str, value: Any) -> None:
        if name == PAUSED:
            (self._open.clear if value else self._open.set)()
        elif value is None:
            self._values.pop(name, None)
        else:
            self._values[name] = value

    async def enter(self) -> None:
        """Wait out a pause, and count the call as running until `leave`."""
        while self.is_paused and (task := asyncio.current_task()):
            self.waiting.add(task)
            try:
                await self._open.wait()
            finally:
                self.waiting.remove(task)
        self.in_flight += 1

    def leave(self) -> None:
        self.in_flight -= 1

    def pins(self, name: str, run: str | None, wire: Wire, request: JsonObject) -> JsonObject:
        """Return the fields to set in a request that goes upstream in this protocol."""
        of_name = self._values.get(pins_of(name), {})
        own = self._values.get(pins_of(id_in_run(name, run)), of_name)
        pins: JsonObject = self._server_pins | self._values.get(PINS, {}) | own
        if cap := pins.pop("max_tokens", None):
            pins |= _capped(wire, request, cap)
        return pins

    def stamp(self, generation: Generation, at_start: str | None, *, is_withheld: bool) -> None:
        """Give a generation the weight versions that were set while it was sampled.

        If none was, and the engine has withheld its own, one span says so with a null.
        """
        at_end = self.weight_version
        if at_start is at_end is None and not is_withheld:
            return
        end = None if generation.token_ids is None else len(generation.token_ids)
        generation.weight_versions = [{"version": at_start, "start": 0, "end": end}]
        if at_end != at_start:  # Only the engine could know at which token.
            generation.weight_versions = [
                {"version": at_start, "start": 0, "end": None},
                {"version": at_end, "start": None, "end": end},
            ]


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
