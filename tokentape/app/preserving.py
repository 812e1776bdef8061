"""Wiring `--preserve-history`.

Rendering gets a process of its own. In the relay's, loading a tokenizer would stall every stream,
and in the worker's, a call would wait behind the building of records.
"""

import functools
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from tokentape.app.building import make_tokenizers
from tokentape.app.settings import BuildSettings, ServerSettings
from tokentape.app.worker_process import WorkerProcess
from tokentape.capture_store.cluster import Cluster
from tokentape.capture_store.offers import find_offering
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.preserve.cache import DrawCache
from tokentape.preserve.finder import Finder
from tokentape.preserve.notes import Miss, MissError
from tokentape.preserve.preserver import Policy, Preserver
from tokentape.preserve.seam_process import Rendering
from tokentape.preserve.seams import Seams
from tokentape.proxy.admission.routes import Identity
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.templates.chat_model import ChatModel


def make_preserver(
    settings: ServerSettings, process: WorkerProcess, cluster: Cluster, sync: Callable[[], None]
) -> Preserver:
    arguments = jsonio.load_object(settings.chat_template_kwargs or "{}") or {}
    return Preserver(
        Policy(settings.chat_template, arguments, settings.restore_tool_calls),
        Finder(DrawCache(settings.history_cache_mb << 20), _Store(cluster, sync)),
        Rendering(functools.partial(process.call, _render)),
    )


@dataclass(frozen=True, slots=True)
class _Store:
    cluster: Cluster
    sync_all: Callable[[], None]

    def offering(
        self, keys: Sequence[int], identity: Identity, known: Container[str] = ()
    ) -> dict[int, list[Exchange]]:
        with self.cluster.database.reading() as connection:
            return find_offering(connection, keys, identity.caller, identity.trajectory, known)

    def sync(self, *, only_if_shared: bool = False) -> None:
        if not only_if_shared or len(self.cluster.live_replicas()) > 1:
            self.sync_all()


def _render(
    settings: BuildSettings,
    method: Callable[..., Any],
    engine: str,
    base_model: str | None,
    request: JsonObject,
    *arguments: Any,
) -> Any:
    """Runs in the child, where an exception that is raised would be logged as a fault."""
    tokenizers, name = make_tokenizers(settings), request.get("model")
    try:
        model = tokenizers.find(name, base_model)
    except AttributionError as error:
        # The hub can take long to say no again, and no call is to wait for that.
        threading.Thread(target=tokenizers.has, args=(name, base_model), daemon=True).start()
        return MissError(Miss.NO_TOKENIZER, f"{error.detail} Pass --tokenizer.")
    seams = _seams(model, engine, settings.chat_template_kwargs)
    try:
        return method(seams, tokenizers.applied_to(request), *arguments)
    except MissError as error:
        return error


@functools.lru_cache(64)
def _seams(model: ChatModel, engine: str, defaults: str | None) -> Seams:
    return Seams(model, engine, jsonio.load_object(defaults or "{}") or {})
