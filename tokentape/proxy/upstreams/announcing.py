"""Telling the operator what an upstream is, and what will keep its calls from being trained on."""

import logging

from tokentape.engines.base import KEY_REFUSED, Description, Engine
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.loader import is_missing_folder

logger = logging.getLogger(__name__)

_MOST_NAMED = 5


class Announcer:
    def __init__(self, name: str, tokenizers: Tokenizers) -> None:
        self._name = name
        self._tokenizers = tokenizers
        self._told: tuple[object, ...] | None = None
        self._has_told_failure = False
        self.engine: Engine | None = None
        """The one that was announced last."""

    def failed(self, failure: Exception) -> None:
        """Tell only of an upstream that has never answered. Health checks and calls do the rest."""
        if self.engine or self._has_told_failure:
            return
        self._has_told_failure = True
        cause = str(failure).rstrip(".") or "it took too long"
        fault, advice = "does not answer", "Check --upstream, unless the engine is still starting."
        if getattr(failure, "status", 0) in KEY_REFUSED:
            fault, advice = "wants a key", "Check --upstream-key, unless agents send their own."
        logger.warning("The upstream %s %s: %s. %s", self._name, fault, cause, advice)

    def found(self, engine: Engine, description: Description, models: list[str]) -> None:
        # Not the models' names, since a trainer may load another adapter at every step.
        facts = (engine, description.version, description.missing_ids, bool(models))
        if facts == self._told:
            return
        self._told, self.engine = facts, engine
        if not engine.gives_evidence:
            logger.warning(
                "The upstream %s is neither vLLM nor SGLang, so it is not asked for token ids. "
                "If it is one of them behind a router, pass %s. %s",
                self._name,
                "--engine" if engine.by_tokens else "--token-route or --engine",
                f"It serves {_named(models)}.",
            )
            return
        by_tokenizer: dict[str | None, list[str]] = {}
        for model in models:
            chosen = self._tokenizers.choice(model, description.base_model(model))
            by_tokenizer.setdefault(chosen, []).append(model)
        shown = list(by_tokenizer.items())[:_MOST_NAMED]
        served = [
            f"{_named(names)} with "
            + (f"the tokenizer {chosen}" if chosen else "no known tokenizer")
            for chosen, names in shown
        ]
        if rest := len(models) - sum(len(names) for _, names in shown):
            served.append(f"and {rest} more")
        logger.info(
            "The upstream %s is %s. It serves %s.",
            self._name,
            " ".join(filter(None, (engine.title, description.version))),
            "; ".join(served) or _named([]),
        )
        if description.missing_ids:
            logger.warning("The upstream %s %s", self._name, description.missing_ids)
        for chosen, names in shown:
            if chosen is None or is_missing_folder(chosen):
                logger.warning(
                    "The tokenizer of %s on %s is %s. Pass --tokenizer, or %s.",
                    *(_named(names), self._name),
                    "not on this machine" if chosen else "not known",
                    "calls are refused" if engine.by_tokens else "records have ids but no spans",
                )


def _named(models: list[str]) -> str:
    named = ", ".join(repr(model[:200]) for model in models[:_MOST_NAMED]) or "no listed model"
    rest = len(models) - _MOST_NAMED
    return f"{named} and {rest} more" if rest > 0 else named
