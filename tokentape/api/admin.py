"""The controls of a running cluster. Each route returns once every replica has the change."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from sqlalchemy import Connection
from starlette.exceptions import HTTPException

from tokentape.api import schemas
from tokentape.api.parameters import (
    YEAR_SECONDS,
    Backend,
    Body,
    Run,
    SmallJsonRoute,
    Store,
    UnsyncedStore,
)
from tokentape.api.responses import Json, api_router, invalid, not_found, page
from tokentape.capture_store.controls import (
    get_control,
    pins_in_run,
    pins_of,
    pins_of_calls,
    set_controls,
)
from tokentape.capture_store.database import StoreError, Write
from tokentape.capture_store.naming import find_named, namesakes
from tokentape.capture_store.queries import get_trajectories
from tokentape.capture_store.trajectories import RESTARTED, claim, restart
from tokentape.cluster import controls
from tokentape.cluster.controls import Pins
from tokentape.model import clock, keys
from tokentape.model.clock import DAY_SECONDS
from tokentape.model.names import MAX_NAME_LENGTH, upstream_name
from tokentape.model.validating import name_of

router = api_router(route_class=SmallJsonRoute)


def _without_login(url: str) -> str:
    if "@" in url:
        raise ValueError("an address with a login would be stored; use --upstream-key")
    return upstream_name(url)


TrajectoryId = Annotated[str, name_of("trajectory")]


class Pause(Body):
    timeout: float = Field(
        default=600, ge=0, le=DAY_SECONDS, description="Seconds to wait for calls."
    )
    drain: bool = Field(default=True, description="False leaves running calls to the engine.")
    expires_in: float | None = Field(
        default=None, gt=0, le=YEAR_SECONDS, description="Seconds after which calls go on unasked."
    )


class WeightVersion(Body):
    weight_version: Annotated[str, name_of("weight version")] | None = None


class UpstreamAddress(Body):
    url: Annotated[str, Field(max_length=1024), AfterValidator(_without_login)]


class RestartRequest(Body):
    reason: str = Field(default=RESTARTED, min_length=1, max_length=MAX_NAME_LENGTH)


class KeyRequest(Body):
    run: Annotated[str, name_of("run")] | None = None
    group: Annotated[str, name_of("group")] | None = None
    expires_in: float = Field(default=DAY_SECONDS, gt=0, le=YEAR_SECONDS, description="Seconds.")


@router.get("/control")
def get_state(store: UnsyncedStore) -> Json:
    """Get the pause, the weight version, the server's pins and the replicas."""
    with store.database.reading() as connection:
        paused, version, pins = (
            get_control(connection, name)
            for name in (controls.PAUSED, controls.WEIGHT_VERSION, controls.PINS)
        )
    replicas = [
        {"id": row.id, "seen_at": clock.to_iso(row.seen_at)}
        for row in store.cluster.live_replicas()
    ]
    held = controls.Pause.stored(paused)
    state = {"paused": bool(held and not held.has_expired), "pause": held and held.to_json()}
    return Json(state | {"weight_version": version, "pins": pins or {}, "replicas": replicas})


@router.post("/pause")
def pause(store: UnsyncedStore, body: Pause | None = None) -> Json:
    """Make new calls wait, and by default return once the running ones are over.

    A 503 leaves it paused. Pausing again sets a new expiry.
    """
    body, now = body or Pause(), clock.now()
    expires_at = now + int(body.expires_in * clock.SECOND) if body.expires_in else None
    with _changing(store, seconds=body.timeout, idle=body.drain) as write:
        held = _stored_pause(write.connection)
        held = held if held and not held.has_expired else controls.Pause(now)
        held = controls.Pause(held.since, expires_at, held.leaves_calls or not body.drain)
        set_controls(write, {controls.PAUSED: held._asdict()})
    with store.database.reading() as connection:
        held = _stored_pause(connection)
    if held and held.has_expired:
        raise HTTPException(409, "The pause expired before it had taken hold. Raise expires_in.")
    return get_state(store)


@router.post("/resume")
def resume(store: UnsyncedStore, body: WeightVersion | None = None) -> Json:
    """Let calls go on, under a new weight version if one is given."""
    version = body and body.weight_version
    named = {controls.WEIGHT_VERSION: version} if version else {}
    with _changing(store) as write:
        set_controls(write, {controls.PAUSED: False} | named)
    return get_state(store)


@router.put("/weight-version")
def set_weight_version(store: UnsyncedStore, body: WeightVersion) -> Json:
    """Set the version of generations for which the engine names none."""
    with _changing(store) as write:
        held = _stored_pause(write.connection)
        ended = {controls.PAUSED: False} if held and held.has_expired else {}
        set_controls(write, ended | {controls.WEIGHT_VERSION: body.weight_version})
    return get_state(store)


@router.put("/pins")
def set_pins(store: UnsyncedStore, pins: Pins) -> Json:
    """Replace the settings pinned for all calls. An empty object removes them."""
    with _changing(store) as write:
        set_controls(write, {controls.PINS: pins.model_dump(exclude_none=True) or None})
    return get_state(store)


@router.put("/trajectories/{id}/pins")
def set_trajectory_pins(
    store: UnsyncedStore, id: TrajectoryId, pins: Pins, run: Run = None
) -> Json:
    """Replace the settings pinned for one trajectory, which outrank the server's."""
    values = pins.model_dump(exclude_none=True)
    if run is None:
        store.cluster.sync()  # Another run's first call may make the name ambiguous.
    with store.database.reading() as connection:
        row, rows = find_named(connection, id, run), namesakes(connection, id)
        of_name = get_control(connection, pins_of(row.name if row and row.name else id))
    # Having none must outrank the pins of the name too.
    own = values if values or of_name else None
    changes: dict[str, Any]
    if row and row.name:
        changes = {pins_of(row.id): own}
    elif run is None:
        changes = dict.fromkeys(pins_of_calls(id, row.named_run or row.run) if row else ())
        changes[pins_of(id)] = values or None
    else:
        changes = {pins_in_run(id, row.named_run or run if row else run): own}
        if rows == ([row] if row else []):  # Calls that name no run are this trajectory's too.
            changes[pins_in_run(id, None)] = own
    with _changing(store) as write:
        set_controls(write, changes)
    return Json({"trajectory_id": id, "pins": values})


@router.post("/trajectories/{id}/restart", response_model=schemas.Restart)
def restart_trajectory(
    store: Store, id: TrajectoryId, body: RestartRequest | None = None, run: Run = None
) -> Json:
    """Set aside the calls that have begun so far, with the reward, for another attempt."""
    with store.database.writing() as write:
        row = find_named(write.connection, id, run)
        if row and row.set_aside:
            raise invalid(f"{id!r} holds calls that were set aside, and cannot be restarted.")
        key = row.id if row else claim(write, id, run, is_asked=True)
        earlier = restart(write, key, (body or RestartRequest()).reason)
        found = {i.id: i.to_json() for i in get_trajectories(write.connection, [key, earlier])}
    return Json({"trajectory": found[key], "earlier": found[earlier]})


@router.post("/trajectories/{id}/keys")
def issue_key(
    store: UnsyncedStore, id: TrajectoryId, body: KeyRequest | None = None, run: Run = None
) -> Json:
    """Issue an API key with which an agent can write to this trajectory and no other."""
    if not store.admin_key:
        raise invalid("Trajectory keys are signed with the admin key. Start with --admin-key.")
    wanted = body or KeyRequest()
    if run is not None and wanted.run not in (None, run):
        raise invalid(f"The query names the run {run!r}, and the body {wanted.run!r}.")
    if run is None and wanted.run is None:
        # A key is only signed, so it can be had while the store is away.
        with suppress(StoreError):
            store.cluster.sync()
            with store.database.reading() as connection:
                find_named(connection, id, None)
    expires_at = clock.now() + int(wanted.expires_in * clock.SECOND)
    key = keys.sign(keys.Grant(id, run or wanted.run, wanted.group, expires_at), store.admin_key)
    return Json({"trajectory_id": id, "key": key, "expires_at": clock.to_iso(expires_at)})


@router.get("/upstreams")
def list_upstreams(store: UnsyncedStore) -> Json:
    """List the upstreams, with their health and running calls as this replica sees them."""
    return page(store.upstreams(), None, has_more=False)


@router.post("/upstreams")
def add_upstream(store: UnsyncedStore, body: UpstreamAddress) -> Json:
    """Add an upstream, or take a drained one back. The answer's `url` is its name in the list."""
    return _set_upstream(store, body.url, "active")


@router.post("/upstreams/drain")
def drain_upstream(store: UnsyncedStore, body: UpstreamAddress) -> Json:
    """Send an upstream no more calls. Those that are running finish."""
    if all(upstream["url"] != body.url for upstream in store.upstreams()):
        raise not_found("upstream", body.url)
    return _set_upstream(store, body.url, "drained")


def _set_upstream(store: Backend, url: str, state: str) -> Json:
    with _changing(store) as write:
        states = get_control(write.connection, controls.UPSTREAMS) or {}
        set_controls(write, {controls.UPSTREAMS: states | {url: state}})
    return page(store.upstreams(), None, has_more=False, url=url)


def _stored_pause(connection: Connection) -> controls.Pause | None:
    return controls.Pause.stored(get_control(connection, controls.PAUSED))


@contextmanager
def _changing(store: Backend, **waiting: Any) -> Iterator[Write]:
    """Change controls, and then wait until every replica has the change."""
    with store.database.writing() as write:
        yield write
    store.cluster.wait_for(write.revision, **waiting)
