"""What all adapters share: one rollout, from the trainer's engines to the rows that it trains."""

import asyncio
import inspect
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

import httpx

from tokentape import Client, Rollout
from tokentape.trainers import Agent, Options, RolloutError

Row = dict[str, Any]

_log = logging.getLogger("tokentape.trainers")

_FOLLOW_SECONDS = 1.0
_BUILD_SECONDS = 5.0
# What the trainer does not set is pinned too, or the agent's own value would bend the policy.
_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_NOT_MEANT_FOR_TRAINING = {"side_call", "replaced_retry", "no_loss", "set_aside"}
_NO_EVIDENCE = {"token_ids_missing", "prompt_ids_missing", "logprobs_missing"}


@dataclass(frozen=True)
class Policy:
    """Where the trainer's weights are served just now."""

    engines: Sequence[str]
    version: int | None = None
    model: str | None = None
    """By default the first that the engines list."""


@dataclass(frozen=True)
class Outcome:
    """A rollout with all its rows, or one that is dropped and has neither rows nor a reward."""

    rollout: Rollout
    versions: tuple[int | None, int | None]
    """The trainer's, before and after."""
    rows: list[Row] = field(default_factory=list)
    reward: float | None = None
    dropped: str | None = None
    """The reason."""


class _DropError(Exception):
    pass


class Runner:
    """Runs an agent for a trainer. It serves any event loop, since some trainers change theirs."""

    def __init__(
        self,
        agent: Agent,
        format: str,
        *,
        url: str = "http://localhost:8400",
        run: str,
        max_drops: int = 128,
        takes_images: bool = False,
    ) -> None:
        if not callable(agent):
            raise TypeError(f"The agent must be a function of (rollout, task), not {agent!r}.")
        self._agent, self._format, self._run, self._max_drops = agent, format, run, max_drops
        self._client, self._include = Client(url), ["images"] * takes_images
        self._lock = threading.Lock()
        self._policy: Policy | None = None
        self._asked_at = -math.inf
        self._listed_model = ""
        self._numbers = count()
        self._dropped: set[int] = set()
        self._warned: set[str] = set()

    async def run(
        self,
        task: Mapping[str, Any],
        find_policy: Callable[[], Policy],
        group: str | None,
        sampling: Mapping[str, Any],
        max_row_tokens: int | None = None,
    ) -> Outcome:
        """Run one rollout. `find_policy` may block, and `sampling` has vLLM's names."""
        number, name = next(self._numbers), uuid.uuid4().hex
        first = await asyncio.to_thread(self._follow, find_policy, time.monotonic())
        pins: Any = _pins(sampling) | {"model": first.model or self._listed_model}
        labels: Any = {"run": self._run, "group": group, "metadata": {"rollout": name}}
        rollout = await asyncio.to_thread(self._client.rollout, name, pins=pins, **labels)
        # A group shares its prompt, and agents append to it.
        own = {key: deepcopy(value) if key == "prompt" else value for key, value in task.items()}
        acting = asyncio.ensure_future(self._act(rollout, own))
        try:
            # An asynchronous trainer changes its weights between an agent's calls.
            while not (await asyncio.wait([acting], timeout=_FOLLOW_SECONDS))[0]:
                recently = time.monotonic() - _FOLLOW_SECONDS
                await asyncio.to_thread(self._follow, find_policy, recently)
        finally:
            acting.cancel()
        last = await asyncio.to_thread(self._follow, find_policy, time.monotonic())
        versions = first.version, last.version
        try:
            reward = acting.result()
            rows = await asyncio.to_thread(self._rows, labels, max_row_tokens)
        except _DropError as drop:
            # Without a reward, it stays out of the server's baselines too.
            reason = {"dropped": str(drop)[:1000]}
            await asyncio.to_thread(rollout.finish, reward=None, metadata=reason)
            _log.warning("Dropped the rollout %s: %s", name, drop, exc_info=drop.__cause__)
            self._count_drop(number, drop)
            return Outcome(rollout, versions, dropped=str(drop))
        await asyncio.to_thread(rollout.finish, reward=reward)
        return Outcome(rollout, versions, rows, reward)

    async def split_error(self, outcome: Outcome, limit: str) -> RolloutError:
        """`limit` says why this trainer cannot take several rows."""
        records = await asyncio.to_thread(list, self._client.records(outcome.rollout.id))
        causes = {f"{s.kind}: {s.advice}" for record in records if (s := record.split_reason)}
        return RolloutError(
            f"The rollout {outcome.rollout.id} split into {len(outcome.rows)} rows, and {limit}. "
            "`tokentape serve --preserve-history` keeps a conversation in one row, if the agent "
            f"only appends to it. The cause was {' '.join(sorted(causes))}"
        )

    def _follow(self, find_policy: Callable[[], Policy], since: float) -> Policy:
        """Bring the server in line with the trainer, unless that was begun after `since`."""
        with self._lock:
            known = self._policy
            if known and self._asked_at > since:
                return known
            asked_at, policy = time.monotonic(), find_policy()
            if not known or set(policy.engines) != set(known.engines):
                self._use(policy.engines)
                self._listed_model = policy.model or _first_model(policy.engines[0])
            if not known or policy.version != known.version:
                self._client.set_weight_version(policy.version)
            self._policy, self._asked_at = policy, asked_at
            return policy

    def _use(self, engines: Sequence[str]) -> None:
        """Any other engine has other weights, such as those of an earlier job."""
        if not engines:
            raise RolloutError("The trainer lists no engine.")
        wanted = {self._client.add_upstream(_address(engine)) for engine in engines}
        for upstream in list(self._client.upstreams()):
            if upstream["url"] not in wanted and not upstream["drained"]:
                _log.warning("Draining %s, which is no engine of this trainer.", upstream["url"])
                self._client.drain_upstream(upstream["url"])

    async def _act(self, rollout: Rollout, task: dict[str, Any]) -> float:
        # A thread each: in a shared pool, long agents would hold up every other rollout.
        thread = ThreadPoolExecutor(1, "tokentape-agent")
        called = thread.submit(self._agent, rollout, task)
        thread.shutdown(wait=False)
        try:
            result = await asyncio.wrap_future(called)
            reward = await result if inspect.isawaitable(result) else result
        except Exception as error:
            raise _DropError(f"the agent raised {error!r}") from error
        if reward is not None and not hasattr(reward, "__float__"):
            raise RolloutError(f"The agent must return a number or None, and returned {reward!r}.")
        if reward is None or not math.isfinite(reward):
            raise _DropError(f"the agent returned {reward} as its reward")
        return float(reward)

    def _rows(self, labels: Any, max_tokens: int | None) -> list[Row]:
        while True:
            feed = self._client.rows(
                self._format, max_tokens=max_tokens, include=self._include, **labels
            )
            rows = list(feed)
            if not feed.left_out["build_pending"]:
                break
            # A busy server is no reason to drop it, and every build ends in records or an error.
            _log.warning("Waiting for the records of %s.", labels["metadata"]["rollout"])
            time.sleep(_BUILD_SECONDS)
        # A call that gives no record is in no count of the feed.
        totals = self._client.stats(**labels)
        if missing := _NO_EVIDENCE & set(totals["evidence_problems"]):
            raise RolloutError(
                f"The engine gives no exact tokens ({', '.join(sorted(missing))}). Start "
                "`tokentape serve` with --token-route, or see what `tokentape doctor` says."
            )
        if totals["exchanges_by_status"].get("aborted"):
            raise _DropError("the engine aborted a reply, which --resume-aborted would continue")
        if not totals["exchanges_by_status"].get("complete"):
            raise _DropError("no call of the agent to rollout.base_url was answered")
        lost = {*(+feed.left_out), *totals["evidence_problems"]} - _NOT_MEANT_FOR_TRAINING
        if "images" in lost:
            raise _DropError("it has images, and this trainer would train without their pixels")
        if lost or not rows:
            raise _DropError(f"rows were left out as {', '.join(sorted(lost or feed.left_out))}")
        if len({row["revision"] for row in rows}) > 1:
            raise _DropError("the agent went on calling after it had returned")
        if feed.caveats["grammar"] and "grammar" not in self._warned:
            self._warned.add("grammar")
            _log.warning("Some tokens were sampled under a grammar, which the trainer cannot see.")
        return rows

    def _count_drop(self, number: int, drop: _DropError) -> None:
        """Count in the order of starting, since failures tend to be the first to end."""
        self._dropped.add(number)
        sides = (takewhile(self._dropped.__contains__, count(number, step)) for step in (1, -1))
        if (streak := sum(len(list(side)) for side in sides) - 1) >= self._max_drops:
            raise RolloutError(
                f"{streak} rollouts in a row were dropped, the last because {drop}. If that is "
                "to be expected, raise max_drops."
            ) from drop.__cause__


def _pins(sampling: Mapping[str, Any]) -> Row:
    names = (*_NEUTRAL, "max_tokens", "seed")
    pins = _NEUTRAL | {name: sampling[name] for name in names if sampling.get(name) is not None}
    # Both engines take -1 for no limit, and SGLang refuses 0.
    return pins | {"top_k": pins["top_k"] or -1}


def _address(engine: str) -> str:
    """Trainers give an engine's address with or without the scheme and `/v1`."""
    url = engine if "://" in engine else f"http://{engine}"
    return url.rstrip("/").removesuffix("/v1")


def _first_model(engine: str) -> str:
    listing = httpx.get(f"{_address(engine)}/v1/models", timeout=60, trust_env=False)
    listing.raise_for_status()
    return str(listing.json()["data"][0]["id"])


def new_name() -> str:
    """A trainer counts its groups anew after a restart, so their names need a part like this."""
    return uuid.uuid4().hex[:12]


def captured(row: Row, column: str, option: str) -> Any:
    """Return a column that the trainer's settings need and that the server captures on request."""
    if row[column] is None:
        raise RolloutError(
            f"The trainer needs {column}, and the rollout {row['trajectory_id']} has none. Start "
            f"`tokentape serve` with {option}."
        )
    return row[column]


def take_options(keywords: Row) -> Any:
    """Take the adapters' options out of keywords that hold the trainer's own too."""
    return {name: keywords.pop(name) for name in Options.__annotations__ if name in keywords}


def has_baseline(kept: int, size: int) -> bool:
    """Whether to train a group. SkyRL and verl take a lone survivor's reward for its advantage."""
    return kept > 1 or size == 1


def blank_row() -> Row:
    """Holds a dropped rollout's place, in slime's format, and trains nothing."""
    row: Row = {"tokens": [0, 0], "response_length": 1, "loss_mask": [0], "status": "failed"}
    return row | {"rollout_log_probs": [0.0]}
