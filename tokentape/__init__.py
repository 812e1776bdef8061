"""Tokentape records the exact token ids of LLM agent calls and turns them into training records."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokentape.app.embedding import create_app as create_app
    from tokentape.client.capturing.capture import capture as capture
    from tokentape.client.capturing.capture import no_capture as no_capture
    from tokentape.client.errors import ApiError as ApiError
    from tokentape.client.errors import AttributionError as AttributionError
    from tokentape.client.errors import HistoryError as HistoryError
    from tokentape.client.errors import NotFoundError as NotFoundError
    from tokentape.client.errors import TokentapeError as TokentapeError
    from tokentape.client.errors import UnreachableError as UnreachableError
    from tokentape.client.group import TrajectoryGroup as TrajectoryGroup
    from tokentape.client.histories.chat import ChatHistory as ChatHistory
    from tokentape.client.histories.completions import PromptSpan as PromptSpan
    from tokentape.client.histories.completions import (
        StringCompletionsHistory as StringCompletionsHistory,
    )
    from tokentape.client.histories.completions import (
        TokenCompletionsHistory as TokenCompletionsHistory,
    )
    from tokentape.client.histories.converting import MessagesHistory as MessagesHistory
    from tokentape.client.histories.converting import ResponsesHistory as ResponsesHistory
    from tokentape.client.histories.selecting import History as History
    from tokentape.client.histories.source import Source as Source
    from tokentape.client.record import Record as Record
    from tokentape.client.record import first_occurrence_masks as first_occurrence_masks
    from tokentape.client.rest.clients import AsyncClient as AsyncClient
    from tokentape.client.rest.clients import AsyncRollout as AsyncRollout
    from tokentape.client.rest.clients import Client as Client
    from tokentape.client.rest.clients import Rollout as Rollout
    from tokentape.client.rest.routes import GroupInfo as GroupInfo
    from tokentape.client.trajectory import Trajectory as Trajectory
    from tokentape.model.exchange import Exchange as Exchange
    from tokentape.model.exchange import Generation as Generation
    from tokentape.model.record import TokenFlag as TokenFlag
    from tokentape.model.trajectory import TrajectoryInfo as TrajectoryInfo
    from tokentape.tokenization.templates.loader import get_tokenizer as get_tokenizer
else:
    # Each name is loaded on first use: an agent that only captures never pays for the server.
    _NAMES = {
        "app.embedding": ["create_app"],
        "client.capturing.capture": ["capture", "no_capture"],
        "client.rest.clients": ["AsyncClient", "AsyncRollout", "Client", "Rollout"],
        "client.errors": [
            "ApiError",
            "AttributionError",
            "HistoryError",
            "NotFoundError",
            "TokentapeError",
            "UnreachableError",
        ],
        "client.group": ["TrajectoryGroup"],
        "client.histories.chat": ["ChatHistory"],
        "client.histories.completions": [
            "PromptSpan",
            "StringCompletionsHistory",
            "TokenCompletionsHistory",
        ],
        "client.histories.converting": ["MessagesHistory", "ResponsesHistory"],
        "client.histories.selecting": ["History"],
        "client.histories.source": ["Source"],
        "client.record": ["Record", "first_occurrence_masks"],
        "client.rest.routes": ["GroupInfo"],
        "client.trajectory": ["Trajectory"],
        "model.exchange": ["Exchange", "Generation"],
        "model.record": ["TokenFlag"],
        "model.trajectory": ["TrajectoryInfo"],
        "tokenization.templates.loader": ["get_tokenizer"],
    }
    _HOMES = {name: module for module, names in _NAMES.items() for name in names}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokentape' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"tokentape.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
