"""The relay's side of rendering, which happens in another process."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

from tokentape.model.jsonio import JsonObject
from tokentape.preserve.notes import Miss, MissError
from tokentape.proxy.call import Call

_T = TypeVar("_T")
# Long enough to load a tokenizer that is on disk. A download goes on without the call.
_PATIENCE_SECONDS = 60


class Elsewhere(Protocol):
    def __call__(
        self,
        method: Callable[..., Any],
        engine: str,
        base_model: str | None,
        request: JsonObject,
        *arguments: Any,
    ) -> Any:
        """Return what a method of the model's `Seams` gives, or its MissError. It blocks."""


class Rendering:
    def __init__(self, elsewhere: Elsewhere) -> None:
        self._elsewhere = elsewhere
        # Its own thread, so that a queue here cannot use up those that reach the store.
        self._thread = ThreadPoolExecutor(1, "render")
        self._busy_since: float | None = None

    async def run(self, method: Callable[..., _T], call: Call, *arguments: Any) -> _T:
        """Call a method of `Seams` with this call's request, or raise MissError."""
        subject = (call.engine.name, call.base_model, call.upstream_request)
        job = partial(self._render, method, *subject, *arguments)
        # Counted from the job that holds the others up, or each call would wait for it anew.
        now = time.monotonic()
        patience = _PATIENCE_SECONDS - (now - (self._busy_since or now))
        try:
            async with asyncio.timeout(patience):
                result: _T = await asyncio.wrap_future(self._thread.submit(job))
        except TimeoutError:
            detail = f"The tokenizer was not ready after {_PATIENCE_SECONDS} s."
            raise MissError(Miss.NO_TOKENIZER, detail) from None
        if isinstance(result, MissError):
            raise result
        return result

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _render(self, *job: Any) -> Any:
        self._busy_since = time.monotonic()
        try:
            return self._elsewhere(*job)
        finally:
            self._busy_since = None
