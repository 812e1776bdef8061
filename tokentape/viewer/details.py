"""The pages about one group, trajectory, record or exchange."""

from collections.abc import Sequence
from dataclasses import astuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import overview, queries
from tokentape.formats.advantages import Baseline
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import as_object, objects
from tokentape.model.record import TokenFlag
from tokentape.preserve.notes import upstream_request
from tokentape.viewer.conversations import Step, main_conversation
from tokentape.viewer.query import Query
from tokentape.viewer.rendering import render
from tokentape.viewer.source import source_of
from tokentape.viewer.text import visible
from tokentape.viewer.tokens import Speller, stretches

COLUMNS = 8


def show_group(request: Request) -> Response:
    query, source = Query(request, "start"), source_of(request)
    run, name, start = query.get("run"), query.get("group") or "", query.get("start") or 0
    with source.database.reading() as connection:
        members = queries.group_members(connection, run, name)
    source.catch_up(info.id for info in members if info.record_count is None)
    with source.database.reading() as connection:
        members = queries.group_members(connection, run, name)
        members.sort(key=lambda info: (info.reward is None, -(info.reward or 0)))
        rows = overview.with_totals(connection, members)
        compared = members[start : start + COLUMNS]
        trees = [
            main_conversation(queries.list_exchanges(connection, info.id)) for info in compared
        ]
    if not members:
        raise HTTPException(404, f"There is no group {name!r}{f' in run {run!r}' if run else ''}.")
    conversations = [tree.steps if tree else [] for tree in trees]
    shared = _shared_opening(conversations)
    rewards = {info.id: info.reward for info in members if info.reward is not None}
    baseline = Baseline.of(list(rewards.values()))
    return render(
        request,
        "group",
        query=query,
        rows=rows,
        advantages={key: baseline.advantage(r) for key, r in rewards.items() if baseline},
        opening=shared,
        columns=[(info, c[len(shared) :]) for info, c in zip(compared, conversations, strict=True)],
        start=start,
        width=COLUMNS,
    )


def show_trajectory(request: Request) -> Response:
    number = Query(request, "branch").get("branch") or 1
    built, exchanges = source_of(request).trajectory(request.path_params["id"])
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
        records=built.records,
        exchanges=exchanges,
        numbers=_numbers(exchanges),
        tree=tree,
        branch=branch,
        tools=[as_object(tool.get("function")) or tool for tool in tools],
        # Each reply's tokens, in the first record that holds them.
        places={
            (placed.exchange_id, placed.index): (record, placed)
            for record in reversed(built.records)
            for placed in record.generations
        },
    )


def show_record(request: Request) -> Response:
    source, name = source_of(request), request.path_params["record"]
    built, exchanges = source.trajectory(request.path_params["id"])
    record = next((record for record in built.records if record.id == name), None)
    if record is None:
        raise HTTPException(404, f"This trajectory has no record {name!r}.")
    speller = Speller(source.token_bytes, exchanges)
    texts = speller.texts(record)
    tokens = {
        "ids": record.token_ids,
        "texts": texts and list(map(visible, texts)),
        "logprobs": record.logprobs,
        "flags": record.flags,
        "flag_bits": {flag.name: flag.value for flag in TokenFlag},
        "loss": record.loss_mask,
        "stretches": [astuple(stretch) for stretch in stretches(record)],
        "calls": _numbers(exchanges),
        "split": record.split_reason and record.split_reason.token,
    }
    return render(
        request,
        "record",
        info=built.trajectory,
        records=built.records,
        record=record,
        tokens=tokens,
        parting=speller.parting(record, built.records),
    )


def show_exchange(request: Request) -> Response:
    name = request.path_params["id"]
    with source_of(request).database.reading() as connection:
        exchange = queries.get_exchange(connection, name)
    if exchange is None:
        raise HTTPException(404, f"There is no exchange {name!r}.")
    return render(
        request, "exchange", exchange=exchange, upstream_request=upstream_request(exchange)
    )


def _numbers(exchanges: Sequence[Exchange]) -> dict[str, int]:
    return {exchange.id: number for number, exchange in enumerate(exchanges, 1)}


def _shared_opening(conversations: list[list[Step]]) -> list[Step]:
    """Return the task: the messages with which all rollouts begin, before any reply."""
    shared = []
    for steps in zip(*filter(None, conversations), strict=False):
        if any(step.node.is_sampled or step.node.key != steps[0].node.key for step in steps):
            break
        shared.append(steps[0])
    return shared
