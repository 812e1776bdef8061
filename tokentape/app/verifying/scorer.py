"""Sampling from an engine and having it score ids, over its token route."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tokentape.engines.base import version_names
from tokentape.engines.reading import MISREAD
from tokentape.engines.sampling import NEUTRAL
from tokentape.engines.token_calls import Order, Output, Score, TokenCall
from tokentape.model import jsonio
from tokentape.model.exchange import Logprobs, Protocol, TokenIds
from tokentape.model.jsonio import JsonObject, objects
from tokentape.protocols.choices import error_message
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.upstreams.upstream import Upstream

_CALL_SECONDS = 600
_FRESH_TOKENS, _HOT_TOKENS = 64, 8


class ScoringError(Exception):
    """The engine did not score or sample as it was asked to."""


class Calibration(NamedTuple):
    """What tokens that the engine has only just sampled show of it."""

    errors: Logprobs
    """How far scoring is from sampling on this stack, with nothing wrong."""
    mode: str
    weight_version: str | None


class _AnyRoute(Upstream):
    by_tokens = True


class Scorer:
    def __init__(self, upstream: Upstream, runner: asyncio.Runner) -> None:
        self._upstream, self._runner = upstream, runner
        runner.run(upstream.discovery.refresh([]))
        if failure := upstream.discovery_failure():
            raise ScoringError(failure.message)
        if upstream.engine.token_call is None or not upstream.engine.has_completions:
            raise ScoringError(
                f"{upstream.name} is neither vLLM nor SGLang. If it is, pass --engine."
            )
        self.engine = upstream.engine
        self._kind: type[TokenCall] = upstream.engine.token_call

    def score(self, model: str | None, ids: TokenIds, start: int, top: int = 0) -> list[Score]:
        """Return the raw scores of `ids[start:]`."""
        path, body = self._kind.scoring(self._weights(model), ids, start, top)
        with _reading():
            scores = self._kind.scores_in(jsonio.loads(self._post(path, body)), ids, start)
            if len(scores) != len(ids) - start:
                raise ValueError(f"{len(scores)} scores for {len(ids) - start} tokens")
            return scores

    def calibrate(self, model: str | None, prompts: Sequence[TokenIds]) -> Calibration:
        fresh = [self._resample(model, prompt, 1, _FRESH_TOKENS) for prompt in prompts]
        errors = np.concatenate([errors for errors, _ in fresh])
        # Only processed logprobs change with the temperature.
        hot, output = self._resample(model, prompts[0], 2, _HOT_TOKENS)
        mode = "raw" if hot.mean() <= max(10 * errors.mean(), 0.01) else "processed"
        return Calibration(errors, mode, version_names(objects(output.weight_versions))[-1])

    def _resample(
        self, model: str | None, prompt: TokenIds, temperature: float, count: int
    ) -> tuple[Logprobs, Output]:
        settings = {"temperature": temperature, "max_tokens": count, "ignore_eos": True}
        call = self._kind(Order(self._weights(model) | NEUTRAL | settings, prompt))
        with _reading():
            call.read(self._post(call.path, call.body))
            (output,) = call.outputs
            if not output.ids or len(output.logprobs) != len(output.ids):
                raise ValueError("no ids with logprobs")
            ids = np.concatenate([prompt, output.ids], dtype=np.int32)
            again = [score.logprob for score in self.score(model, ids, len(prompt))]
            return np.abs(np.array(output.logprobs, float) - again), output

    def _weights(self, model: str | None) -> JsonObject:
        named = {"model": model}
        return named | self.engine.weights_fields(Protocol.COMPLETIONS, named)

    def _post(self, path: str, body: JsonObject) -> bytes:
        asking = asyncio.wait_for(self._upstream.ask(path, body, []), _CALL_SECONDS)
        try:
            status, answer = self._runner.run(asking)
        except RefusalError as refusal:
            raise ScoringError(refusal.message) from None
        except TimeoutError:
            raise ScoringError(f"{path} gave no answer in {_CALL_SECONDS} s.") from None
        if status >= 400:
            said = error_message(jsonio.load_object(answer) or {}) or ""
            raise ScoringError(f"{path} answered HTTP {status}. {said[:300]}".strip())
        return answer


@contextmanager
def scoring(url: str, engine: str, key: str | None) -> Iterator[Scorer]:
    upstream = _AnyRoute(url, engine, key)
    with asyncio.Runner() as runner:
        try:
            yield Scorer(upstream, runner)
        finally:
            runner.run(upstream.close())


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except MISREAD as error:
        raise ScoringError(f"The engine's answer holds no logprobs that fit ({error!r}).") from None
