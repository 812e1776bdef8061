"""The operations on groups' settings and on batches."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypedDict, Unpack

from tokentape.client.documents import plain
from tokentape.client.rest.operations import API, Listing, Request, Steps
from tokentape.client.rest.routes import GroupInfo, format_options, group_info, segment
from tokentape.formats.registry import Format
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import one_of

_ROWS_AT_ONCE = 1000


class GroupSettings(TypedDict, total=False):
    """What is left out stays as it is, and None removes."""

    size: int | None
    deadline: float | datetime | None
    """Seconds from now, or a time. One without an offset is in UTC."""


@dataclass(slots=True, eq=False)
class Batch:
    name: str
    run: str | None
    weight_version: str | None
    """The server's, when the batch was taken."""
    groups: list[JsonObject] = field(repr=False)
    """Each has its `id`, its `staleness`, and its members' `trajectory_ids` and `rewards`."""
    skipped: Counter[str]
    """How many complete groups were passed over, by reason."""
    rows: list[JsonObject] = field(repr=False)
    left_out: Counter[str]
    caveats: Counter[str]


def update_group(
    id: str, *, run: str | None = None, **settings: Unpack[GroupSettings]
) -> Steps[GroupInfo]:
    """Say when a group is complete: with `size` finished and rewarded members, or at `deadline`."""
    values = {k: v.isoformat() if isinstance(v, datetime) else v for k, v in settings.items()}
    path = f"{API}/groups/{segment('group', id)}"
    return group_info((yield Request("PATCH", path, {"run": run}, jsonio.dumps(plain(values)))))


def batch(
    name: str,
    *,
    run: str | None = None,
    groups: int | None = None,
    max_staleness: int | None = None,
    skip_equal_rewards: bool = False,
    wait: float = 0,
    format: str = "records",
    model: str | None = None,
    max_tokens: int | None = None,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    scale_advantages: bool = False,
) -> Steps[Batch]:
    """Take this many complete groups, and return their rows with token lists as numpy arrays.

    Raise TooFewGroupsError, and take none, if there are not enough within `wait` seconds. A name
    that was taken before gives the same groups and rows again, also without `groups`.
    """
    has_columns = bool(one_of(Format, format).shape.columns)
    path = _path(name)
    order = {"run": run, "groups": groups, "max_staleness": max_staleness, "wait": wait}
    body = jsonio.dumps(plain(order | {"skip_equal_rewards": skip_equal_rewards}))
    taking = Request("PUT", path, body=body, waits=wait)
    taken = yield Request("GET", path) if groups is None else taking
    params = format_options(format, max_tokens, include, exclude, scale_advantages)
    params |= {"model": model, "limit": _ROWS_AT_ONCE}
    pages = Listing(f"{path}/rows", dict, params, is_arrow=has_columns)
    rows = yield from pages.whole()
    about = {key: taken[key] for key in ("name", "run", "weight_version", "groups")}
    counts: JsonObject = {"left_out": pages.left_out, "caveats": pages.caveats}
    return Batch(**about, **counts, skipped=Counter(taken["skipped"]), rows=rows)


def batches(*, run: str | None = None) -> Listing[JsonObject]:
    """List batches without their rows, oldest first."""
    return Listing(f"{API}/batches", dict, {"run": run})


def delete_batch(name: str) -> Steps[None]:
    """Delete a batch, which frees its groups for another."""
    yield Request("DELETE", _path(name), is_repeatable=False)


def _path(name: str) -> str:
    return f"{API}/batches/{segment('batch', name)}"
