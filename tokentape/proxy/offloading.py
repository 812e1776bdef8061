"""Keeping work that grows with a call's size off the event loop, where it would stall all streams.

A thread suits work in many short steps. Parsing tens of megabytes is one step, during which no
other thread runs, so that takes a process.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple, cast

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")

THREAD_BYTES = 1 << 20
PROCESS_BYTES = 8 << 20

# Only one thread runs Python at a time, so more would only take more turns from the loop.
_thread = ThreadPoolExecutor(1, "large-calls")


async def off_loop(size: int, function: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
    """Run work on this many bytes. For few, handing it over would cost more than doing it."""
    if size < THREAD_BYTES:
        return function(*arguments)
    return await asyncio.wrap_future(_thread.submit(function, *arguments))


class ParsingProcess:
    def __init__(self, call_child: Callable[..., Any]) -> None:
        """`call_child(f, *arguments)` blocks, and returns `f(tokenizers, *arguments)`."""
        self._call_child = call_child
        self._thread = ThreadPoolExecutor(1, "parsing")

    async def run(self, function: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
        """The function gets copies of its arguments, unless the process fails."""
        try:
            handed = self._thread.submit(self._call_child, _apply, function, *arguments)
            return cast(_T, await asyncio.wrap_future(handed))
        except Exception:
            logger.exception("A large reply is read in the proxy's own process.")
        return await off_loop(PROCESS_BYTES, function, *arguments)


def _apply(_tokenizers: object, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
