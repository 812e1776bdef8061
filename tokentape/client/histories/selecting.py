"""From a trajectory's exchanges to the views of one model's histories."""

from collections.abc import Callable, Sequence

from tokentape.client.errors import HistoryError
from tokentape.client.histories.base import Origin
from tokentape.client.histories.chat import ChatHistory
from tokentape.client.histories.completions import StringCompletionsHistory, TokenCompletionsHistory
from tokentape.client.histories.converting import MessagesHistory, ResponsesHistory
from tokentape.client.histories.tracing import Tracer
from tokentape.client.tokenizing import checked_tree, one_model
from tokentape.model.exchange import Exchange, Protocol, Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import one_of

CompletionsHistory = TokenCompletionsHistory | StringCompletionsHistory
History = ChatHistory | MessagesHistory | ResponsesHistory | CompletionsHistory

_ITEM_VIEWS: dict[Protocol, type[ChatHistory | MessagesHistory | ResponsesHistory]] = {
    Protocol.CHAT: ChatHistory,
    Protocol.MESSAGES: MessagesHistory,
    Protocol.RESPONSES: ResponsesHistory,
}


def selected(
    exchanges: Sequence[Exchange], model: str | None, protocol: str | None = None
) -> list[Exchange]:
    """Return the answered calls of exactly one model, in exactly one protocol."""
    found = [exchange for exchange in exchanges if exchange.status is Status.COMPLETE]
    if protocol is not None:
        wanted = one_of(Protocol, protocol)
        found = [exchange for exchange in found if exchange.protocol == wanted]
    model = one_model(found, model)
    found = [exchange for exchange in found if exchange.model == model]
    if len(protocols := sorted({exchange.protocol.value for exchange in found})) > 1:
        raise HistoryError(
            f"{model!r} was called in the protocols {protocols}. Take histories(protocol=...)."
        )
    return found


def views(
    exchanges: Sequence[Exchange], chosen: list[Exchange], labels: Callable[[], JsonObject]
) -> list[History]:
    if not chosen:
        return []
    model, protocol = chosen[0].model, chosen[0].protocol
    # Other models' calls stay in, so that a record says the same of its split as the worker's.
    kept = [e for e in exchanges if e.model != model or e.protocol is protocol]
    tree = checked_tree(chosen)
    origins = [Origin(kept, history, labels) for history in tree.histories]
    if view := _ITEM_VIEWS.get(protocol):
        tracer = Tracer(view._shape, kept, tree)
        return [
            view._view(tracer.traced[origin.history.turns[-1].sample], origin) for origin in origins
        ]
    has_ids = all(g.has_exact_ids for exchange in chosen for g in exchange.generations)
    kind = TokenCompletionsHistory if has_ids else StringCompletionsHistory
    return [kind._view(origin) for origin in origins]
