"""Testing an upstream, through a real server with a store of its own, as an agent would meet it."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import httpx

from tokentape.app.server import App
from tokentape.app.serving import bind, serving
from tokentape.app.settings import ServerSettings
from tokentape.app.verifying.run import verify
from tokentape.app.verifying.scorer import ScoringError, scoring
from tokentape.client.record import Record
from tokentape.engines.base import KEY_REFUSED
from tokentape.engines.registry import engine_named, is_listed
from tokentape.engines.sampling import NEUTRAL
from tokentape.model import jsonio
from tokentape.model.exchange import EvidenceProblem, Protocol, effect_of
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.names import new_id
from tokentape.protocols.choices import error_message

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
_TOOL = {"name": "get_weather", "description": "The weather in a city.", "parameters": _CITY}
_TOOLS = [{"type": "function", "function": _TOOL}]
# Mistral's templates take only ids of nine letters and digits.
_CALL_ID = "call12345"
_CALL = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
_TOOL_TURNS = [
    {"role": "assistant", "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}]},
    {"role": "tool", "tool_call_id": _CALL_ID, "content": "Sunny, 21 °C."},
]
_PLAIN_TURNS = [{"role": "assistant", "content": "Sunny."}, {"role": "user", "content": "Thanks."}]

_GATEWAY = "If a gateway or router is in between, point --upstream at the engine itself."
_FIX_FOR_TEMPLATE = (
    "Give Tokentape what the engine was started with: --tokenizer, --chat-template and "
    "--chat-template-kwargs. Until then records have exact ids and losses, but no CONTENT or spans."
)


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """Records can be trained on all the same."""
    FAILED = "FAILED"


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    verdict: Verdict
    detail: str
    fix: str = ""


def examine(values: dict[str, Any], model: str | None) -> Iterator[Finding]:
    """Yield findings as they are made. `values` are options of `tokentape serve`."""
    with tempfile.TemporaryDirectory() as folder:
        own: dict[str, Any] = {"data_dir": Path(folder), "db": None, "no_worker": True}
        # Not from the environment, whose keys, pins and database are those of a real server.
        settings = ServerSettings.model_construct(**values | own)
        app = App(settings)
        with (
            serving(app, bind("127.0.0.1", 0)) as url,
            httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
        ):
            try:
                yield from _Examination(client, model, settings).findings()
            except httpx.HTTPError as error:
                fix = "Try again when the engine is less busy, and read its log."
                yield Finding("Engine", Verdict.FAILED, f"A call broke off: {error!r}", fix)


class _Examination:
    def __init__(self, client: httpx.Client, model: str | None, settings: ServerSettings) -> None:
        self._settings, self._by_tokens = settings, settings.token_route
        self._client = client
        self._model = model

    def findings(self) -> Iterator[Finding]:
        yield (reach := self._reach())
        if reach.verdict is Verdict.FAILED:
            return
        chat = self._call(_CHAT, messages=_QUESTION)
        yield _evidence("Chat", chat)
        yield _evidence("Chat, streamed", self._call(_CHAT, messages=_QUESTION, stream=True))
        tools = self._call(_CHAT, messages=_QUESTION, tools=_TOOLS, stream=True, max_tokens=128)
        yield _tools(tools)
        for check, stream in (("Completions", {}), ("Completions, streamed", {"stream": True})):
            if not engine_named(chat["engine"]).has_completions:
                break
            found = _evidence(check, self._call(_COMPLETIONS, prompt="Paris is", **stream))
            # They do not take the token route, so nothing more can be done for them.
            is_excused = self._by_tokens and found.verdict is Verdict.FAILED
            yield replace(found, verdict=Verdict.WARNING) if is_excused else found
        if ids := _prompt_ids(chat):
            # Not the ids that the messages give, or an engine that ignores them would pass.
            yield from self._token_in(chat["engine"], ids[:1] + ids)
            yield self._parity(has_tools=tools["status"] == "complete")
            if (
                engine_named(chat["engine"]).has_completions
                and not chat["generations"][0]["evidence_problem"]
            ):
                yield self._logprobs(self._call(_CHAT, messages=_QUESTION, **NEUTRAL))

    def _logprobs(self, exchange: JsonObject) -> Finding:
        """Verify one record, as `tokentape verify` would."""
        settings, check = self._settings, "Logprobs"
        records = map(Record.from_json, self._read(exchange["trajectory_id"], "records"))
        try:
            with scoring(settings.upstream[0], exchange["engine"], settings.upstream_key) as scorer:
                result = verify(
                    scorer, records, 1, weight_version=None, announced_version=None, tolerance=None
                )
        except ScoringError as error:
            fix = "This matters only to tokentape verify, which needs the engine to score a prompt."
            return Finding(check, Verdict.WARNING, f"Not scored again: {error}", fix)
        if result is None:
            return Finding(check, Verdict.WARNING, "The call gave no record.")
        if result.disagrees_with_itself:
            off = result.calibration.errors.mean()
            detail = f"The engine disagrees with itself, by {off:.1e} as a mean."
            return Finding(check, Verdict.FAILED, detail, "Check that its workers have one model.")
        mode = (
            f"They are {result.calibration.mode}: pass --logprobs-mode {result.calibration.mode}."
        )
        if not result.compared:
            fix = "Serve some calls, and run tokentape verify."
            return Finding(check, Verdict.WARNING, f"None could be compared. {mode}", fix)
        detail = f"Scored again, {len(result.errors)} are within {result.errors.max():.0e}. {mode}"
        if result.mismatches:
            fix = "That is more than the engine's noise. Check that all its workers have one model."
            return Finding(check, Verdict.FAILED, detail, fix)
        return Finding(check, Verdict.OK, detail)

    def _reach(self) -> Finding:
        response = self._client.get("/v1/models")
        body = jsonio.load_object(response.content) or {}
        models = [str(card.get("id")) for card in objects(body.get("data"))]
        if not models and not (self._model and response.status_code == 404):
            is_locked = response.status_code in KEY_REFUSED
            fix = (
                "Pass its key as --upstream-key."
                if is_locked
                else "Check --upstream, and that the engine has finished starting."
            )
            cause = (
                error_message(body) or f"/v1/models lists no model (HTTP {response.status_code})."
            )
            return Finding("Engine", Verdict.FAILED, cause, fix)
        self._model = self._model or models[0]
        if models and not is_listed(self._model, models):
            fix = f"Pass one of these as --model: {', '.join(models)}."
            return Finding("Engine", Verdict.FAILED, f"It has no model {self._model!r}.", fix)
        return Finding("Engine", Verdict.OK, f"It serves {self._model!r}.")

    def _token_in(self, engine: str, ids: list[int]) -> Iterator[Finding]:
        known = engine_named(engine)
        calls = (
            {"Completions": self._call(_COMPLETIONS, prompt=ids)} if known.has_completions else {}
        )
        calls["Chat"] = self._call(_CHAT, messages=_QUESTION, **known.prompt_fields({}, ids) or {})
        for name, exchange in calls.items():
            check = f"Token-in, {name}"
            if _prompt_ids(exchange) == ids:
                yield Finding(check, Verdict.OK, "The engine read exactly the ids that were sent.")
            else:
                cause = exchange["error"] or "The engine did not read the ids that were sent."
                fix = (
                    "This matters only if prompts are sent as ids, as --preserve-history does on "
                    f"Chat. There, --token-route is the remedy. {_GATEWAY}"
                )
                yield Finding(check, Verdict.WARNING, cause, fix)

    def _parity(self, *, has_tools: bool) -> Finding:
        fields = (
            {"messages": _QUESTION + _TOOL_TURNS, "tools": _TOOLS}
            if has_tools
            else {"messages": _QUESTION + _PLAIN_TURNS}
        )
        exchange = self._call(_CHAT, **fields)
        records = self._read(exchange["trajectory_id"], "records")
        if records and records[0]["content_attribution_complete"]:
            detail = f"Our rendering equals all {len(_prompt_ids(exchange) or [])} prompt ids."
            if self._by_tokens:  # The engine has rendered nothing to compare with.
                detail = "The prompt is rendered here, and all its tokens are attributed."
            return Finding("Template", Verdict.OK, detail)
        cause = records[0]["attribution_failure"] if records else exchange["error"]
        source = f"The engine names its tokenizer {exchange['base_model']!r}."
        return Finding(
            "Template", Verdict.WARNING, f"Not proved: {cause}. {source}", _FIX_FOR_TEMPLATE
        )

    def _call(self, path: str, **fields: Any) -> JsonObject:
        """Make a call in a trajectory of its own, and return its exchange."""
        body = {"model": self._model, "max_tokens": 32} | fields
        name = new_id("doctor")
        self._client.post(f"/t/{name}{path}", json=body)
        return self._read(name, "exchanges")[0]

    def _read(self, trajectory_id: str, part: str) -> list[JsonObject]:
        response = self._client.get(f"/api/v1/trajectories/{trajectory_id}/{part}")
        return objects(response.raise_for_status().json()["data"])


def _evidence(check: str, exchange: JsonObject) -> Finding:
    if exchange["status"] != "complete":
        cause = f"HTTP {exchange['http_status']}: {exchange['error'] or exchange['status']}"
        return Finding(
            check, Verdict.FAILED, cause, "The call itself failed. See the engine's log."
        )
    generation, engine = exchange["generations"][0], exchange["engine"]
    if problem := generation["evidence_problem"]:
        is_logprobs = EvidenceProblem(problem).spares_ids
        effect = effect_of(EvidenceProblem(problem))
        known = engine_named(engine)
        fix = (
            known.logprobs_advice
            if is_logprobs
            else known.advice_on_ids(Protocol(exchange["protocol"]))
        )
        fix += f" {_GATEWAY}" * known.gives_evidence
        return Finding(check, Verdict.FAILED, f"{problem}: such calls {effect}.", fix)
    prompt, sampled = len(generation["prompt_token_ids"]), len(generation["token_ids"])
    detail = f"{engine} gave {prompt} prompt ids, and {sampled} sampled ids with their logprobs."
    return Finding(check, Verdict.OK, detail)


def _tools(exchange: JsonObject) -> Finding:
    check = "Chat with tools, streamed"
    if exchange["http_status"] != 400:
        return _evidence(check, exchange)
    fix = "For tools, the engine needs --tool-call-parser, and vLLM --enable-auto-tool-choice too."
    fix *= "token route" not in exchange["error"]  # That refusal says what to do.
    return Finding(check, Verdict.WARNING, f"Refused: {exchange['error']}", fix)


def _prompt_ids(exchange: JsonObject) -> list[int] | None:
    """Return the prompt's ids, if the engine's own counts bear them out."""
    for generation in exchange["generations"]:
        problem = generation["evidence_problem"]
        if problem is None or EvidenceProblem(problem).spares_ids:
            return list(generation["prompt_token_ids"])
    return None
