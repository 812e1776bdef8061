"""`Client` and `AsyncClient`: the same operations, carried out in two ways."""

from typing import Unpack

from tokentape.client.rest import admin, routes
from tokentape.client.rest.connection import (
    AsyncConnection,
    Connection,
    async_paged,
    awaited,
    blocking,
    paged,
)
from tokentape.client.rest.rollout import AsyncRollout, Rollout, Setup, start


class Client(Connection):
    """A Tokentape server's REST API. One client may serve many threads."""

    def rollout(self, id: str | None = None, **setup: Unpack[Setup]) -> Rollout:
        """Start a trajectory, and return the address and key for its agent."""
        return Rollout(self, *self._run(start(self, id, setup)))

    trajectories = paged(routes.trajectories)
    exchanges = paged(routes.exchanges)
    histories = paged(routes.histories)
    records = paged(routes.records)
    rows = paged(routes.rows)
    groups = paged(routes.groups)
    info = blocking(routes.info)
    trajectory = blocking(routes.trajectory)
    update = blocking(routes.update)
    upload = blocking(routes.upload)
    delete = blocking(routes.delete)
    exchange = blocking(routes.exchange)
    group = blocking(routes.group)
    stats = blocking(routes.stats)
    check_alive = blocking(routes.check_alive)
    check_ready = blocking(routes.check_ready)
    metrics = blocking(routes.metrics)

    control = blocking(admin.control)
    pause = blocking(admin.pause)
    resume = blocking(admin.resume)
    set_weight_version = blocking(admin.set_weight_version)
    pin = blocking(admin.pin)
    issue_key = blocking(admin.issue_key)
    add_upstream = blocking(admin.add_upstream)
    drain_upstream = blocking(admin.drain_upstream)
    upstreams = paged(admin.upstreams)


class AsyncClient(AsyncConnection):
    """`Client` for asyncio: await each call, and read each list with `async for`."""

    async def rollout(self, id: str | None = None, **setup: Unpack[Setup]) -> AsyncRollout:
        """Start a trajectory, and return the address and key for its agent."""
        return AsyncRollout(self, *await self._run(start(self, id, setup)))

    trajectories = async_paged(routes.trajectories)
    exchanges = async_paged(routes.exchanges)
    histories = async_paged(routes.histories)
    records = async_paged(routes.records)
    rows = async_paged(routes.rows)
    groups = async_paged(routes.groups)
    info = awaited(routes.info)
    trajectory = awaited(routes.trajectory)
    update = awaited(routes.update)
    upload = awaited(routes.upload)
    delete = awaited(routes.delete)
    exchange = awaited(routes.exchange)
    group = awaited(routes.group)
    stats = awaited(routes.stats)
    check_alive = awaited(routes.check_alive)
    check_ready = awaited(routes.check_ready)
    metrics = awaited(routes.metrics)

    control = awaited(admin.control)
    pause = awaited(admin.pause)
    resume = awaited(admin.resume)
    set_weight_version = awaited(admin.set_weight_version)
    pin = awaited(admin.pin)
    issue_key = awaited(admin.issue_key)
    add_upstream = awaited(admin.add_upstream)
    drain_upstream = awaited(admin.drain_upstream)
    upstreams = async_paged(admin.upstreams)
