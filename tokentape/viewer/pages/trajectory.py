"""One trajectory: its conversations, a record of it, and a call."""

from collections.abc import Iterable
from dataclasses import astuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import queries
from tokentape.model.jsonio import as_object, objects
from tokentape.model.record import TokenFlag
from tokentape.preserve.notes import upstream_request
from tokentape.viewer import problems
from tokentape.viewer.conversations import main_conversation
from tokentape.viewer.pages.source import source_of
from tokentape.viewer.query import Query
from tokentape.viewer.rendering import render
from tokentape.viewer.text import visible
from tokentape.viewer.tokens import Speller, stretches


def show_trajectory(request: Request) -> Response:
    query = Query(request, "branch")
    number = query.get("branch") or 1
    built = source_of(request).trajectory(
        request.path_params["id"], request.query_params.get("run")
    )
    exchanges, heads = list(built.exchanges.values()), list(built.records.heads())
    tree = main_conversation(exchanges)
    branches = list(tree.walk()) if tree else []
    if number > max(len(branches), 1):
        raise HTTPException(404, f"This trajectory has no branch {number}.")
    branch = branches[number - 1] if branches else None
    if wanted := request.path_params.get("exchange"):
        holding = (
            b for b in branches for s in b.steps if s.node.is_sampled and s.exchange.id == wanted
        )
        branch = next(holding, branch)
    tools = objects(branch.steps[-1].exchange.chat_request.get("tools")) if branch else []
    return render(
        request,
        "trajectory",
        info=built.trajectory,
        records=heads,
        exchanges=exchanges,
        numbers=_numbers(built.exchanges),
        tree=tree,
        branch=branch,
        tools=[as_object(tool.get("function")) or tool for tool in tools],
        # Each reply's tokens, in the first record that holds them.
        places={
            (placed.exchange_id, placed.index): (record, placed)
            for record in reversed(heads)
            for placed in record.generations
        },
    )


def show_record(request: Request) -> Response:
    source, name = source_of(request), request.path_params["record"]
    built = source.trajectory(request.path_params["id"], request.query_params.get("run"))
    heads = list(built.records.heads())
    number = next((n for n, head in enumerate(heads, 1) if head.id == name), None)
    if number is None:
        raise HTTPException(404, f"This trajectory has no record {name!r}.")
    record, speller = built.records[number - 1], Speller(source.token_bytes, built)
    texts = speller.texts(record)
    tokens = {
        "ids": record.token_ids,
        "texts": texts and list(map(visible, texts)),
        "logprobs": record.logprobs,
        "flags": record.flags,
        "flag_bits": {flag.name: flag.value for flag in TokenFlag},
        "loss": record.loss_mask,
        "stretches": [astuple(stretch) for stretch in stretches(record)],
        "images": {
            str(image.start): image.sha256 for image in record.images if image.start is not None
        },
        "calls": _numbers(built.exchanges),
        "split": record.split_reason and record.split_reason.token,
    }
    return render(
        request,
        "record",
        info=built.trajectory,
        records=heads,
        number=number,
        record=record,
        tokens=tokens,
        parting=speller.parting(record),
    )


def show_exchange(request: Request) -> Response:
    name = request.path_params["id"]
    with source_of(request).database.reading() as connection:
        exchange = queries.get_exchange(connection, name)
    if exchange is None:
        raise HTTPException(404, f"There is no exchange {name!r}.")
    return render(
        request,
        "exchange",
        exchange=exchange,
        upstream_request=upstream_request(exchange),
        advice=problems.advice_on_call(exchange),
    )


def _numbers(exchange_ids: Iterable[str]) -> dict[str, int]:
    return {key: number for number, key in enumerate(exchange_ids, 1)}
