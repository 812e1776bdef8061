"""Rendering for a call that waits, in a process of its own.

In the relay's, loading a tokenizer would stall every stream, and in the worker's, a call would wait
behind the building of records.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.catalog import Tokenizers

_T = TypeVar("_T")
# Long enough to load a tokenizer that is on disk. A download goes on without the call.
_PATIENCE_SECONDS = 60


class RenderProcess:
    def __init__(self, call_child: Callable[..., Any]) -> None:
        """`call_child(f, *arguments)` blocks, and returns `f(tokenizers, *arguments)`."""
        self._call_child = call_child
        # Its own thread, so that a queue here cannot use up those that reach the store.
        self._thread = ThreadPoolExecutor(1, "render")
        self._busy_since: float | None = None

    async def run(
        self, function: Callable[..., _T], name: Any, base_model: str | None, *arguments: Any
    ) -> _T:
        """Return `function(tokenizers, model, *arguments)`, for the model of this name.

        Raise AttributionError if its tokenizer is not to be had.
        """
        job = (function, name, base_model, *arguments)
        # Counted from the job that holds the others up, or each call would wait for it anew.
        now = time.monotonic()
        patience = _PATIENCE_SECONDS - (now - (self._busy_since or now))
        try:
            async with asyncio.timeout(patience):
                handed = self._thread.submit(self._hand_over, *job)
                missing, result = await asyncio.wrap_future(handed)
        except TimeoutError:
            missing = f"The tokenizer was not ready after {_PATIENCE_SECONDS} s."
        if missing:
            raise AttributionError(AttributionFailure.NO_TOKENIZER, missing)
        return cast(_T, result)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _hand_over(self, *job: Any) -> Any:
        self._busy_since = time.monotonic()
        try:
            return self._call_child(_run_in_child, *job)
        finally:
            self._busy_since = None


def _run_in_child(
    tokenizers: Tokenizers,
    function: Callable[..., Any],
    name: Any,
    base_model: str | None,
    *arguments: Any,
) -> tuple[str | None, Any]:
    """Return why there is no tokenizer, or the result. What is raised is logged as a fault."""
    try:
        model = tokenizers.find(name, base_model)
    except AttributionError as error:
        # The hub can take long to say no again, and no call is to wait for that.
        threading.Thread(target=tokenizers.has, args=(name, base_model), daemon=True).start()
        return f"{error.detail} Pass --tokenizer.", None
    return None, function(tokenizers, model, *arguments)
