"""Finding the tokenizer and the template settings for a call."""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokentape.engines.sampling import base_and_adapter
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.loader import get_tokenizer

logger = logging.getLogger(__name__)

_loaded: dict[tuple[str, bool], ChatModel] = {}
_failed: dict[tuple[str, bool], tuple[float, str]] = {}
_loading = threading.Lock()

RETRY_SECONDS = 60.0


@dataclass(frozen=True, eq=False)
class Tokenizers:
    tokenizer: Any = None
    """A hub id, a folder or a loaded tokenizer. By default, what the engine says it loaded."""
    by_model: Mapping[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None
    override: bool = False
    """Whether the two above win over a request's own, instead of being the engine's defaults."""
    trust_remote_code: bool = False
    retry_in_reads: bool = True
    """A server turns this off, and leaves trying the hub again to its background loop."""
    stock: bool = False
    """Whether what no engine served is rendered by the template as the model ships it."""
    warns: bool = True
    """Whether to log that a tokenizer cannot be loaded."""
    _wrapped: dict[int, ChatModel] = field(default_factory=dict, init=False, repr=False)

    def choice(self, model: str | None, base_model: str | None) -> Any:
        """Return what `find` would load."""
        named = (self.by_model.get(name) for name in (str(model), base_and_adapter(model)[0]))
        choices = (*named, self.tokenizer, base_model)
        return next((choice for choice in choices if choice is not None), None)

    def find(self, model: str | None, base_model: str | None, *, retry: bool = False) -> ChatModel:
        """Return a model's tokenizer, or raise AttributionError."""
        if (chosen := self.choice(model, base_model)) is None:
            detail = f"The upstream does not say which tokenizer {model!r} uses."
            raise AttributionError(AttributionFailure.NO_TOKENIZER, detail)
        if isinstance(chosen, str | Path):
            retry = retry or self.retry_in_reads
            return _load(str(chosen), self.trust_remote_code, retry, self.warns)
        if isinstance(chosen, ChatModel):
            return chosen
        if id(chosen) not in self._wrapped:
            self._wrapped[id(chosen)] = ChatModel.of(chosen)
        return self._wrapped[id(chosen)]

    def has(self, model: str | None, base_model: str | None) -> bool:
        """Whether the tokenizer is to be had by now."""
        try:
            self.find(model, base_model, retry=True)
        except AttributionError:
            return False
        return True

    @property
    def overrides_requests(self) -> bool:
        return self.override and bool(self.chat_template or self.chat_template_kwargs)

    def applied_to(self, request: JsonObject) -> JsonObject:
        """Return the request with its template filled in, and the settings that win over it."""
        template = request.get("chat_template")
        if self.chat_template and (self.override or not template):
            template = self.chat_template
        winning = (self.chat_template_kwargs or {}) if self.override else {}
        return request | {
            "chat_template": template if isinstance(template, str) and template else None,
            "chat_template_kwargs": as_object(request.get("chat_template_kwargs")) | winning,
        }


def _load(name: str, trust_remote_code: bool, retry: bool, warns: bool) -> ChatModel:
    key = (name, trust_remote_code)
    if key not in _loaded and _may_try(key, retry):
        with _loading:
            if key not in _loaded and _may_try(key, retry):
                _try(key, warns)
    if key not in _loaded:
        raise AttributionError(AttributionFailure.NO_TOKENIZER, _failed[key][1])
    return _loaded[key]


def _may_try(key: tuple[str, bool], retry: bool) -> bool:
    """The hub can take long to say no, so its answer is remembered. A missing folder is cheap."""
    if key not in _failed:
        return True
    failed_at, _ = _failed[key]
    try:
        has_changed = Path(key[0]).expanduser().stat().st_ctime >= failed_at
    except (OSError, ValueError, RuntimeError):
        has_changed = False
    return has_changed or (retry and time.time() - failed_at >= RETRY_SECONDS)


def _try(key: tuple[str, bool], warns: bool) -> None:
    name, trust_remote_code = key
    try:
        _loaded[key] = ChatModel.of(get_tokenizer(name, trust_remote_code=trust_remote_code))
    except Exception as error:  # transformers, the hub and the file system each have their own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "trust_remote_code" in str(error):
            cause = "It needs code from its repository, which --trust-remote-code allows"
        detail = f"Loading {name!r} failed: {cause}."
        if warns and key not in _failed:
            logger.warning("%s", AttributionError(AttributionFailure.NO_TOKENIZER, detail))
        _failed[key] = (time.time(), detail)
