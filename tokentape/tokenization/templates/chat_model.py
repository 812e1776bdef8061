"""All that rendering needs from a model's tokenizer."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from tokentape.engines.registry import engine_named
from tokentape.model.jsonio import JsonObject
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.conversation import ChatFormat
from tokentape.tokenization.templates.deepseek import DSML, DeepSeekV4, DeepSeekV32
from tokentape.tokenization.templates.harmony import Harmony
from tokentape.tokenization.templates.jinja import JinjaFormat
from tokentape.tokenization.templates.patches import preserving_template, stock_template
from tokentape.tokenization.templates.renderer import Renderer
from tokentape.tokenization.templates.vocabulary import SlowVocabulary, Vocabulary

NATIVE_FORMATS: dict[str, Callable[[bool], ChatFormat]] = {
    "harmony": Harmony,
    "deepseek_v32": DeepSeekV32,
    "deepseek_v4": DeepSeekV4,
}
"""Each takes whether it may preserve history."""


def native_name(added_tokens: Container[str], has_template: bool, name: str) -> str | None:
    """Recognize a family by its vocabulary, since a fine-tuned model can have any name."""
    if all(token in added_tokens for token in ("<|channel|>", "<|constrain|>", "<|return|>")):
        return "harmony"
    if DSML not in added_tokens or has_template:
        return None
    is_v4 = DeepSeekV4.TOKEN in added_tokens and not re.search(r"(?i)v3[._-]?2", name)
    return "deepseek_v4" if is_v4 else "deepseek_v32"


_RENDERERS_KEPT = 64
_copies: WeakKeyDictionary[Any, Vocabulary] = WeakKeyDictionary()


@dataclass(eq=False)
class ChatModel:
    vocabulary: Vocabulary
    special_tokens: dict[str, str]
    templates: dict[str, str]
    """As the model ships them, by name: `default`, and sometimes `tool_use`."""
    native: str | None = None
    """The encoder that vLLM uses for this family in place of a template."""
    keeps_history: bool = True
    """Whether what no engine served is rendered with earlier reasoning, by default."""
    source: str = ""
    """The folder or hub id that it was loaded from."""
    response_template: JsonObject | None = None

    def __post_init__(self) -> None:
        self.renderer = lru_cache(_RENDERERS_KEPT)(self._renderer)

    @classmethod
    def of(cls, tokenizer: Any) -> "ChatModel":
        """Take what is needed from a transformers tokenizer."""
        if not hasattr(tokenizer, "get_added_vocab"):
            detail = f"{type(tokenizer).__name__} has no chat template. Name its folder instead."
            raise AttributionError(AttributionFailure.NO_TOKENIZER, detail)
        vocabulary = _vocabulary_of(tokenizer)
        given = tokenizer.chat_template or {}
        named = given if isinstance(given, dict) else {"default": given}
        templates = {name: stock_template(template) for name, template in named.items()}
        special = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        source = str(tokenizer.name_or_path)
        native = native_name(vocabulary.added, bool(templates), source)
        # `get_tokenizer` knows whether the user has chosen a template instead, or removal.
        native = getattr(tokenizer.apply_chat_template, "native", native)
        keeps_history = getattr(tokenizer.apply_chat_template, "keeps_history", True)
        parsing = getattr(tokenizer, "response_template", None)
        return cls(vocabulary, special, templates, native, keeps_history, source, parsing)

    def renderer_for(self, engine: str | None, request: JsonObject, **options: bool) -> Renderer:
        """Return the one that a request's template and tools choose."""
        template, with_tools = request.get("chat_template"), bool(request.get("tools"))
        return self.renderer(engine, template, with_tools=with_tools, **options)

    def _renderer(
        self,
        engine: str | None,
        template: str | None = None,
        *,
        with_tools: bool = False,
        preserving: bool = False,
        other_content_format: bool = False,
    ) -> Renderer:
        """Return what an engine renders with, unless `template` replaces the model's own.

        A preserving renderer keeps history as `get_tokenizer` does, given `PRESERVING` arguments.
        """
        chat_format = self._format(engine, template, with_tools, preserving)
        preprocessing = engine_named(engine).preprocessing
        return Renderer(chat_format, preprocessing, self.special_tokens, other_content_format)

    def _format(
        self, engine: str | None, template: str | None, with_tools: bool, preserving: bool
    ) -> ChatFormat:
        if template is not None:
            return JinjaFormat(self.templates.get(template, template))
        own = (with_tools and self.templates.get("tool_use")) or self.templates.get("default")
        if self.native and not (own and engine_named(engine).preprocessing.prefers_template):
            return NATIVE_FORMATS[self.native](preserving)
        if own is None:
            raise AttributionError(AttributionFailure.NO_CHAT_TEMPLATE)
        return JinjaFormat(preserving_template(own) if preserving else own)


def _vocabulary_of(tokenizer: Any) -> Vocabulary:
    """A tokenizer that last padded or truncated has to be copied, which takes seconds."""
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return SlowVocabulary(tokenizer)
    known = _copies.get(tokenizer)
    if known and known.added == tokenizer.get_added_vocab():
        return known
    vocabulary = Vocabulary(backend := tokenizer.backend_tokenizer)
    if vocabulary.tokenizer is not backend:
        _copies[tokenizer] = vocabulary
    return vocabulary
