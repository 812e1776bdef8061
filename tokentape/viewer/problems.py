"""What is wrong with the captured data, and what fixes it."""

from dataclasses import dataclass

from sqlalchemy import Connection

from tokentape.capture_store.overview import Problem, Topic, newest_calls
from tokentape.capture_store.queries import conditions
from tokentape.engines.registry import engine_named
from tokentape.model import split
from tokentape.model.exchange import NO_IDS, EvidenceProblem, Exchange, Protocol, Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.trajectory import Filters
from tokentape.tokenization import failures
from tokentape.viewer.text import words

_DOCTOR = "Run tokentape doctor --upstream URL to see what the engine returns."
_BAD_IDS = f"The engine's report does not add up, so these calls are not trained on. {_DOCTOR}"
_BAD_LOGPROBS = f"The ids are exact and good for SFT, but RL needs logprobs. {_DOCTOR}"
_ADVICE: dict[tuple[Topic, str], str] = {
    (Topic.STATUS, Status.ERROR): "The engine refused the call, broke off or could not be "
    "reached. Each example shows the error.",
    (Topic.STATUS, Status.ABORTED): "The engine aborted the generation, as it does when weights "
    "are updated. Pause Tokentape before an update, or pass --resume-aborted.",
    (Topic.STATUS, Status.DISCONNECTED): "The agent hung up before the reply ended. If it timed "
    "out, raise its timeout.",
    **{(Topic.EVIDENCE, p): f"The upstream gave no token ids. {_DOCTOR}" for p in NO_IDS},
    (
        Topic.EVIDENCE,
        EvidenceProblem.NOT_A_SAMPLE,
    ): "The call scored, searched or filled in text instead of "
    "sampling, so there is nothing to train on.",
    (
        Topic.EVIDENCE,
        EvidenceProblem.ECHO_AMBIGUOUS,
    ): "The reply cannot be told from the echo of its prompt. Leave echo off.",
    (Topic.EVIDENCE, EvidenceProblem.HIDDEN_INPUT): "The model read embeddings or a session that "
    "the prompt's ids do not hold, so a trainer would see another prompt.",
    **{(Topic.EVIDENCE, p): _BAD_LOGPROBS for p in EvidenceProblem if p.spares_ids},
    **{(Topic.SPLIT, kind): text for kind, text in split.ADVICE.items()},
    **{(Topic.ATTRIBUTION, failure): text for failure, text in failures.ADVICE.items()},
}
INTENDED_SPLITS = (split.SplitKind.CHOICE, split.SplitKind.BRANCH, split.SplitKind.NEW_CONVERSATION)
"""These follow from what the agent set out to do, so they are no cause for a warning."""
_TOPICS = {
    Topic.STATUS: ("Failed calls", "Each example shows what went wrong."),
    Topic.EVIDENCE: ("Faulty evidence", _BAD_IDS),
    Topic.ATTRIBUTION: (
        "No attribution",
        "Which tokens are content could not be proved. Each record says why.",
    ),
    Topic.SPLIT: ("Split", "A record ends wherever a prompt does not extend the tokens before it."),
    Topic.GAP: (
        "Calls were lost",
        "The journal could not be written, so these stay out of RL exports. Check the free "
        "space and permissions of --data-dir.",
    ),
    Topic.NO_CALLS: (
        "Rewarded, but no calls",
        "A reward for an id that has no calls makes an empty trajectory. Unless its calls are "
        "still to come, the id was mistyped, or is not the one in the agent's base URL.",
    ),
    Topic.BUILD: (
        "Records could not be built",
        "Each example shows the error, and the server's log has the details. Run "
        "tokentape rebuild once it is fixed.",
    ),
}


@dataclass(frozen=True, slots=True)
class Tally:
    problem: Problem
    count: int
    unit: str


def title(problem: Problem) -> str:
    topic = _TOPICS[problem.topic][0]
    return f"{topic}: {words(problem.reason)}" if problem.reason else topic


def advice(problem: Problem) -> str:
    """Return the way out."""
    return _ADVICE.get((problem.topic, problem.reason)) or _TOPICS[problem.topic][1]


def advice_on_call(call: Exchange) -> str:
    """Why ids are missing depends on the engine, and on how it was asked."""
    if call.evidence_problem not in NO_IDS:
        return advice(Problem(Topic.EVIDENCE, call.evidence_problem or ""))
    asked_in = Protocol.CHAT if call.translated else call.protocol
    return f"{engine_named(call.engine).advice_on_ids(asked_in)} {_DOCTOR}"


def advice_among(connection: Connection, filters: Filters, problem: Problem) -> str:
    """Return the way out for the trajectories that pass these filters."""
    if problem.topic is not Topic.EVIDENCE or problem.reason not in NO_IDS:
        return advice(problem)
    examples = newest_calls(connection, problem, "protocol", *conditions(filters)).values()
    ways = dict.fromkeys(advice_on_call(call).removesuffix(_DOCTOR) for call in examples)
    return "".join(ways) + _DOCTOR


def findings(stats: JsonObject) -> list[Tally]:
    """List the problems in `collect_stats`, the gravest first. Splits are not among them."""
    failed = {s: n for s, n in stats["exchanges_by_status"].items() if s != Status.COMPLETE}
    tallies = (
        (Topic.GAP, {"": stats["trajectories_with_gap"]}, "trajectory"),
        (Topic.BUILD, {"": stats["trajectories_failed"]}, "trajectory"),
        (Topic.NO_CALLS, {"": stats["trajectories_rewarded_without_calls"]}, "trajectory"),
        (Topic.EVIDENCE, stats["evidence_problems"], "call"),
        (Topic.STATUS, failed, "call"),
        (Topic.ATTRIBUTION, stats["attribution_failures"], "record"),
    )
    return [
        Tally(Problem(topic, reason), count, unit)
        for topic, tally, unit in tallies
        for reason, count in sorted(tally.items(), key=lambda item: -item[1])
        if count
    ]


def calls_with_exact_ids(stats: JsonObject) -> tuple[int, int]:
    """Return how many of how many complete calls have them."""
    complete = stats["exchanges_by_status"].get(Status.COMPLETE, 0)
    spared = {problem for problem in EvidenceProblem if problem.spares_ids}
    inexact = sum(n for reason, n in stats["evidence_problems"].items() if reason not in spared)
    return complete - inexact, complete
