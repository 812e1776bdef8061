"""The operations on a server. Each is a method of both clients, under the same name."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import date
from typing import Any, SupportsFloat, TypedDict, Unpack
from urllib.parse import quote

from tokentape.client.documents import plain
from tokentape.client.group import TrajectoryGroup
from tokentape.client.record import Record
from tokentape.client.rest.operations import API, Listing, Request, Steps
from tokentape.client.rows import check_reward, names_in
from tokentape.client.trajectory import Trajectory
from tokentape.model import clock, jsonio
from tokentape.model.dump import dump_exchange, load_exchange
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject, without_nulls
from tokentape.model.names import check_name, upstream_name
from tokentape.model.trajectory import KEYED_FILTERS, TrajectoryInfo

_UPLOAD_BYTES = 8 << 20


class Filters(TypedDict, total=False):
    """Selects trajectories. A time without an offset is in UTC."""

    model: str | None
    run: str | None
    group: str | None
    since: date | str | None
    until: date | str | None
    min_reward: float | None
    max_reward: float | None
    finished: bool | None
    metadata: Mapping[str, Any] | None
    q: str | None
    tool: str | None
    user: str | None
    request_metadata: Mapping[str, Any] | None
    min_length: int | None
    max_length: int | None
    min_metric: Mapping[str, float] | None
    max_metric: Mapping[str, float] | None


class Results(TypedDict, total=False):
    """What is left out stays as it is, and None removes. Metrics and metadata merge by key."""

    reward: SupportsFloat | None
    metrics: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None


class TurnResults(TypedDict, total=False):
    """What is left out stays as it is, and None removes. Metadata merges by key."""

    reward: SupportsFloat | None
    metadata: Mapping[str, Any] | None


class Labels(Results, total=False):
    run: str | None
    group: str | None
    finished: bool


@dataclass(frozen=True, slots=True)
class GroupInfo:
    """What is known about a group apart from its exchanges."""

    id: str
    run: str | None
    revision: int
    finished: bool
    trajectories: list[TrajectoryInfo]
    size: int | None = None
    deadline: int | None = None
    complete: bool = False
    counted: list[str] = field(default_factory=list)
    """The members that count towards its size."""
    batch: str | None = None


def segment(kind: str, name: str) -> str:
    """Spell a run's, group's or trajectory's name as one segment of a path."""
    return quote(check_name(kind, name), safe="")


def trajectories(*, sort: str | None = None, **filters: Unpack[Filters]) -> Listing[TrajectoryInfo]:
    """List trajectories without their exchanges, by default oldest first.

    `sort` is `time`, `reward` or `length`, after a minus for the highest first.
    """
    return Listing(f"{API}/trajectories", _info, query(filters) | {"sort": sort})


def info(id: str, *, run: str | None = None) -> Steps[TrajectoryInfo]:
    """Get a trajectory's labels and counts, without its exchanges.

    `run` is needed where several runs use the name.
    """
    return _info((yield Request("GET", trajectory_path(id), {"run": run})))


def trajectory(id: str, *, run: str | None = None) -> Steps[Trajectory]:
    """Get a trajectory with all its exchanges."""
    return (yield from _with_exchanges((yield from info(id, run=run))))


def update(
    id: str, *, in_run: str | None = None, **labels: Unpack[Labels]
) -> Steps[TrajectoryInfo]:
    """Set a trajectory's reward and other labels, creating it if need be.

    `in_run` picks among the trajectories of one name, since `run` is a label to set.
    """
    body = _labels_body(id, labels)
    return _info((yield Request("PATCH", trajectory_path(id), {"run": in_run}, body)))


def restart(id: str, *, run: str | None = None, reason: str | None = None) -> Steps[TrajectoryInfo]:
    """Empty a trajectory for another attempt. Return the one that has its earlier calls now."""
    path = f"{trajectory_path(id)}/restart"
    request = Request("POST", path, {"run": run}, _body(reason=reason), is_repeatable=False)
    return _info((yield request)["earlier"])


def delete(id: str, *, run: str | None = None) -> Steps[None]:
    """Delete a trajectory with its exchanges and records."""
    yield Request("DELETE", trajectory_path(id), {"run": run}, is_repeatable=False)


def exchanges(trajectory_id: str, *, run: str | None = None) -> Listing[Exchange]:
    """List a trajectory's exchanges, oldest first."""
    return Listing(f"{trajectory_path(trajectory_id)}/exchanges", load_exchange, {"run": run})


def exchange(id: str) -> Steps[Exchange]:
    """Get an exchange by its id, or by the response id that the agent saw."""
    return load_exchange((yield Request("GET", f"{API}/exchanges/{segment('response', id)}")))


def image(sha256: str) -> Steps[bytes]:
    """Get the bytes of an image, by the hash that a record's `images` give."""
    data: bytes = yield Request("GET", f"{API}/images/{segment('image', sha256)}", is_bytes=True)
    return data


def update_exchange(id: str, **labels: Unpack[TurnResults]) -> Steps[None]:
    """Set one turn's reward and metadata, by its id or by the response id that the agent saw."""
    yield Request(
        "PATCH", f"{API}/exchanges/{segment('response', id)}", {}, _labels_body(id, labels)
    )


def histories(trajectory_id: str, *, run: str | None = None) -> Listing[JsonObject]:
    """List the conversation behind each record, as text. `Trajectory.histories` are editable."""
    return Listing(f"{trajectory_path(trajectory_id)}/histories", dict, {"run": run})


def records(
    trajectory_id: str | None = None, *, cursor: str | None = None, **filters: Unpack[Filters]
) -> Listing[Record]:
    """List the records that the server built: one trajectory's, or the feed of all."""
    path = API if trajectory_id is None else trajectory_path(trajectory_id)
    return Listing(f"{path}/records", Record.from_json, query(filters), cursor)


def rows(
    format: str,
    *,
    max_tokens: int | None = None,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    scale_advantages: bool = False,
    cursor: str | None = None,
    **filters: Unpack[Filters],
) -> Listing[JsonObject]:
    """List records in a trainer's format, as a feed. Its `left_out` counts what has no row."""
    params = query(filters) | format_options(format, max_tokens, include, exclude, scale_advantages)
    return Listing(f"{API}/records", dict, params, cursor)


def upload(trajectories: Trajectory | Iterable[Trajectory]) -> Steps[int]:
    """Store a trajectory, a group or any number of them. Return how many exchanges were new."""
    members = [trajectories] if isinstance(trajectories, Trajectory) else list(trajectories)
    if isinstance(trajectories, TrajectoryGroup):
        members = trajectories._labelled_members()
    for member in members:
        if member.reward is not None:
            check_reward(member.id, member.reward)
    stored = 0
    for member in members:
        for body in _upload_bodies(member):
            stored += (yield Request("POST", f"{API}/import", body=body))["exchanges"]
    return stored


def groups(
    *, complete: bool | None = None, cursor: str | None = None, **filters: Unpack[Filters]
) -> Listing[GroupInfo]:
    """List the groups that have a member passing the filters, as a feed."""
    return Listing(f"{API}/groups", group_info, query(filters) | {"complete": complete}, cursor)


def group(id: str, run: str | None = None) -> Steps[TrajectoryGroup]:
    """Get a group with all its exchanges. `run` is needed where several runs use the name."""
    found = group_info((yield Request("GET", f"{API}/groups/{segment('group', id)}", {"run": run})))
    members = []
    for member in found.trajectories:
        members.append((yield from _with_exchanges(member)))
    return TrajectoryGroup(members, id=found.id, run=found.run)


def stats(**filters: Unpack[Filters]) -> Steps[JsonObject]:
    """Get totals, such as records per trajectory and splits by reason."""
    totals: JsonObject = yield Request("GET", f"{API}/stats", query(filters))
    return totals


def check_alive() -> Steps[None]:
    """Raise unless the server answers."""
    yield Request("GET", "/healthz")


def check_ready() -> Steps[None]:
    """Raise, with the reason, unless calls are being captured."""
    yield Request("GET", "/readyz", is_repeatable=False)


def metrics() -> Steps[str]:
    """Get the Prometheus metrics."""
    text: str = yield Request("GET", "/metrics", is_text=True)
    return text


def trajectory_path(id: str) -> str:
    return f"{API}/trajectories/{segment('trajectory', id)}"


def query(filters: Mapping[str, Any]) -> JsonObject:
    named = {name: value for name, value in filters.items() if name not in KEYED_FILTERS}
    return named | {
        f"{kind}.{key}": "null" if value is None else value
        for kind in KEYED_FILTERS
        for key, value in plain(dict(filters.get(kind) or {})).items()
    }


def format_options(
    format: str,
    max_tokens: int | None,
    include: Collection[str],
    exclude: Collection[str],
    scale_advantages: bool,
) -> JsonObject:
    options = {"format": format, "max_tokens": max_tokens, "scale_advantages": scale_advantages}
    return options | {"include": names_in(include), "exclude": names_in(exclude)}


def _labels_body(id: str, labels: Mapping[str, Any]) -> bytes:
    changes = dict(labels)
    if (reward := labels.get("reward")) is not None:
        changes["reward"] = check_reward(id, reward)
    return jsonio.dumps(plain(changes))


def _upload_bodies(trajectory: Trajectory) -> Iterator[bytes]:
    """Cut a long trajectory into bodies that the server takes. It is finished only by the last."""
    labels = replace(trajectory, exchanges=[]).to_json()
    batch: list[JsonObject] = []
    size = 0
    for dumped in map(dump_exchange, trajectory.exchanges):
        length = len(jsonio.dumps(dumped))
        if batch and size + length > _UPLOAD_BYTES:
            yield jsonio.dumps(labels | {"finished": False, "exchanges": batch})
            batch, size = [], 0
        batch.append(dumped)
        size += length
    yield jsonio.dumps(labels | {"exchanges": batch})


def _with_exchanges(info: TrajectoryInfo) -> Steps[Trajectory]:
    labels = {f.name: getattr(info, f.name) for f in fields(Trajectory) if f.kw_only}
    return Trajectory((yield from exchanges(info.id, run=info.run or "").whole()), **labels)


def _info(dumped: JsonObject) -> TrajectoryInfo:
    values = {f.name: dumped[f.name] for f in fields(TrajectoryInfo) if f.name in dumped}
    values |= {name: clock.from_iso(dumped[name]) for name in ("created_at", "updated_at")}
    return TrajectoryInfo(**values)


def group_info(dumped: JsonObject) -> GroupInfo:
    values = {f.name: dumped[f.name] for f in fields(GroupInfo) if f.name in dumped}
    values["trajectories"] = [_info(member) for member in dumped["trajectories"]]
    values["deadline"] = (deadline := dumped.get("deadline")) and clock.from_iso(deadline)
    return GroupInfo(**values)


class Pins(TypedDict, total=False):
    """Settings that replace an agent's own. `max_tokens` is a cap."""

    model: str
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    max_tokens: int


def control() -> Steps[JsonObject]:
    """Get `paused`, `pause`, `weight_version`, the server's `pins` and the `replicas`."""
    state: JsonObject = yield Request("GET", f"{API}/control")
    return state


def pause(
    timeout: float = 600, *, drain: bool = True, expires_in: float | None = None
) -> Steps[None]:
    """Make new calls wait, and return once the running ones are over. A timeout leaves it so.

    Without `drain`, running calls are left to the engine. After `expires_in` seconds, calls go on.
    """
    # An older server refuses fields that it does not know.
    body = _body(timeout=timeout, drain=None if drain else False, expires_in=expires_in)
    yield Request("POST", f"{API}/pause", body=body, waits=timeout, is_repeatable=timeout > 0)


def resume(weight_version: str | int | None = None) -> Steps[None]:
    """Let calls go on, under a new weight version if one is given."""
    yield Request("POST", f"{API}/resume", body=_version(weight_version))


def set_weight_version(weight_version: str | int | None) -> Steps[None]:
    """Set the version of the generations for which the engine names none."""
    yield Request("PUT", f"{API}/weight-version", body=_version(weight_version))


def pin(
    trajectory_id: str | None = None, *, run: str | None = None, **pins: Unpack[Pins]
) -> Steps[None]:
    """Replace the settings pinned for all calls, or for one trajectory's. No settings unpins."""
    path = API if trajectory_id is None else trajectory_path(trajectory_id)
    if trajectory_id is None and run is not None:
        raise ValueError("run picks among the trajectories of one name, so it needs trajectory_id.")
    yield Request("PUT", f"{path}/pins", {"run": run}, body=_body(**pins))


def issue_key(
    trajectory_id: str,
    *,
    run: str | None = None,
    group: str | None = None,
    expires_in: float | None = None,
) -> Steps[str]:
    """Get an API key that writes to this trajectory only, for `expires_in` seconds or a day."""
    body = _body(run=run, group=group, expires_in=expires_in)
    issued = yield Request("POST", f"{trajectory_path(trajectory_id)}/keys", body=body)
    return str(issued["key"])


def upstreams() -> Listing[JsonObject]:
    """List the engines, with their health and running calls."""
    return Listing(f"{API}/upstreams", dict)


def add_upstream(url: str) -> Steps[str]:
    """Add an engine, or take a drained one back. Return its address as `upstreams` spells it."""
    added = yield Request("POST", f"{API}/upstreams", body=_body(url=url))
    return str(added.get("url") or upstream_name(url))  # The first release does not say.


def drain_upstream(url: str) -> Steps[None]:
    """Send an engine no more calls. Those that are running finish."""
    yield Request("POST", f"{API}/upstreams/drain", body=_body(url=url))


def _version(version: str | int | None) -> bytes:
    return _body(weight_version=None if version is None else str(version))


def _body(**values: Any) -> bytes:
    return jsonio.dumps(plain(without_nulls(values)))
