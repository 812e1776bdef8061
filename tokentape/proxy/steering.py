"""This replica's copy of the controls: the pause, the weight version and the pinned settings."""

import asyncio
from typing import Any

from tokentape.model import controls
from tokentape.model.exchange import Generation, Protocol
from tokentape.model.jsonio import JsonObject

_UNSET_BY_ENGINES = "default"
OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


class Steering:
    def __init__(self, pins: JsonObject) -> None:
        self.in_flight = 0
        self._server_pins = pins
        self._values: dict[str, Any] = {}
        self._open = asyncio.Event()
        self._open.set()

    @property
    def is_paused(self) -> bool:
        return not self._open.is_set()

    @property
    def weight_version(self) -> str | None:
        return self._values.get(controls.WEIGHT_VERSION)

    def apply(self, name: str, value: Any) -> None:
        if name == controls.PAUSED:
            (self._open.clear if value else self._open.set)()
        elif value is None:
            self._values.pop(name, None)
        else:
            self._values[name] = value

    async def enter(self) -> None:
        """Wait out a pause, and count the call as running until `leave`."""
        while self.is_paused:
            await self._open.wait()
        self.in_flight += 1

    def leave(self) -> None:
        self.in_flight -= 1

    def pins(self, trajectory_id: str, protocol: Protocol, request: JsonObject) -> JsonObject:
        """Return the fields to set in a request that goes upstream in `protocol`."""
        pins: JsonObject = (
            self._server_pins
            | self._values.get(controls.PINS, {})
            | self._values.get(controls.pins_of(trajectory_id), {})
        )
        if cap := pins.pop("max_tokens", None):
            pins |= _capped(protocol, request, cap)
        return pins

    def stamp(self, generation: Generation, at_start: str | None) -> None:
        """Give a generation the version that was set, unless the engine names one itself."""
        at_end = self.weight_version
        reported = {span.get("version") for span in generation.weight_versions or ()}
        if reported - {_UNSET_BY_ENGINES} or at_start is at_end is None:
            return
        end = None if generation.token_ids is None else len(generation.token_ids)
        generation.weight_versions = [{"version": at_start, "start": 0, "end": end}]
        if at_end != at_start:  # Only the engine could know at which token.
            generation.weight_versions = [
                {"version": at_start, "start": 0, "end": None},
                {"version": at_end, "start": None, "end": end},
            ]


def _capped(protocol: Protocol, request: JsonObject, cap: int) -> JsonObject:
    # The limit that the protocol reads is always set, so that naming another cannot lift the cap.
    own = "max_output_tokens" if protocol is Protocol.RESPONSES else "max_tokens"
    asked = {name: request[name] for name in OUTPUT_LIMITS if request.get(name) is not None}
    if protocol is Protocol.COMPLETIONS and own not in request:
        asked[own] = 16  # Its default, where the others have none.
    return {
        name: min(limit, cap) if type(limit) is int and limit >= 0 else cap
        for name, limit in ({own: cap} | asked).items()
    }
