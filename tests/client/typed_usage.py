"""What a type checker must make of the library. `make lint` checks it, and nothing runs it."""

from collections.abc import Sequence
from typing import assert_type

import tokentape
from tokentape import ChatHistory, History, Record, ResponsesHistory, Trajectory, TrajectoryInfo


def tokenizing(trajectory: Trajectory, multi_history: bool) -> None:
    assert_type(trajectory.tokenize(base_model="folder"), Record)
    assert_type(trajectory.tokenize(multi_history=True), list[Record])
    assert_type(trajectory.tokenize(multi_history=multi_history), Record | list[Record])
    assert_type(trajectory.history(), History)
    assert_type(trajectory.history("messages").to_chat(), ChatHistory)
    assert_type(trajectory.histories("responses"), Sequence[ResponsesHistory])
    assert_type(trajectory.history().tokenize(), Record)
    trajectory.tokenize(template="")  # type: ignore[call-overload]


def collecting(client: tokentape.Client) -> None:
    assert_type(client.rollout(group="g").finish(reward=1), TrajectoryInfo)
    assert_type(client.group("g").tokenize(multi_history=True), list[Record])
    assert_type(list(client.records(group="g")), list[Record])
    client.trajectories(grup="g")  # type: ignore[call-arg]
    with tokentape.capture() as captured:
        assert_type(captured, Trajectory)


async def collecting_async(client: tokentape.AsyncClient) -> None:
    assert_type(await (await client.rollout()).trajectory(), Trajectory)
    assert_type([info async for info in client.trajectories()], list[TrajectoryInfo])
