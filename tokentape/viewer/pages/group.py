"""One group: its rollouts' rewards, and their conversations side by side."""

from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import overview, queries
from tokentape.capture_store.groups import expire_groups, read_groups
from tokentape.formats.selection import Baseline
from tokentape.model.trajectory import Sort, TrajectoryInfo
from tokentape.viewer.conversations import Branch, Step, ending_of, main_conversation
from tokentape.viewer.pages.source import source_of
from tokentape.viewer.query import Query
from tokentape.viewer.rendering import render

COLUMNS = 8


class Column(NamedTuple):
    info: TrajectoryInfo
    steps: list[Step]
    """Of the main conversation, after what all rollouts share."""
    ending: Branch | None
    """The conversation that has the last reply, if that is another."""
    others: list[Branch]


def show_group(request: Request) -> Response:
    query, source = Query(request, "start", "compare"), source_of(request)
    run, name, start = query.get("run"), query.get("group") or "", query.get("start") or 0
    chosen = request.query_params.getlist("compare")
    expire_groups(source.database)
    with source.database.reading() as connection:
        (group,) = read_groups(connection, [(run, name)])
    source.catch_up(info.id for info in group.members if info.record_count is None)
    with source.database.reading() as connection:
        (group,) = read_groups(connection, [(run, name)])
        members = sorted(group.members, key=Sort.BEST.value_of, reverse=True)
        rows = overview.with_totals(connection, members)
        offered = [info for info in members if info.id in chosen or not chosen]
        compared = offered[start : start + COLUMNS]
        trees = [
            main_conversation(queries.list_exchanges(connection, info.id)) for info in compared
        ]
    if not members:
        raise HTTPException(404, f"There is no group {name!r}{f' in run {run!r}' if run else ''}.")
    shared = _shared_opening([tree.steps for tree in trees if tree])
    rewards = {info.id: info.reward for info in members if info.reward is not None}
    baseline = Baseline.of(list(rewards.values()))
    return render(
        request,
        "group",
        query=query,
        group=group.to_json(),
        rows=rows,
        mean=baseline and baseline.mean,
        advantages={key: baseline.advantage(r) for key, r in rewards.items() if baseline},
        opening=shared,
        columns=[_column(*pair, len(shared)) for pair in zip(compared, trees, strict=True)],
        chosen=chosen,
        offered=len(offered),
        start=start,
        width=COLUMNS,
    )


def _column(info: TrajectoryInfo, tree: Branch | None, shared: int) -> Column:
    if tree is None:
        return Column(info, [], None, [])
    ending = ending_of(tree)
    others = [branch for branch in tree.walk() if branch not in (tree, ending)]
    return Column(info, tree.steps[shared:], None if ending is tree else ending, others)


def _shared_opening(conversations: list[list[Step]]) -> list[Step]:
    """Return the task: the messages with which all rollouts begin, before any reply."""
    shared = []
    for steps in zip(*conversations, strict=False):
        if any(step.node.is_sampled or step.node.key != steps[0].node.key for step in steps):
            break
        shared.append(steps[0])
    return shared
