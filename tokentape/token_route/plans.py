"""From a Chat request to its prompt ids, and to all that reading its reply will need.

This runs in the process that renders, since its cost grows with the conversation.
"""

import functools
import gc
import logging
from typing import Any, NamedTuple

from cachetools import LRUCache

from tokentape.engines.given_ids import without_ids
from tokentape.engines.images import without_pixels
from tokentape.engines.registry import ENGINES
from tokentape.engines.token_calls import UnservableError
from tokentape.model import jsonio
from tokentape.model.exchange import TokenIds
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import TURN_FIELDS
from tokentape.token_route.grammars import Constraint, constraint_of
from tokentape.token_route.requests import checked, given_ids, offered_tools
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.reply_syntax import ReplySyntax, SampleTurns, UnreadableError
from tokentape.tokenization.templates.response_parser import ReplyParser, ResponseTemplate

logger = logging.getLogger(__name__)

_TURN_BYTES_KEPT = 128 << 20
_ENTRY_BYTES = 256
# More than any generation prompt takes.
_OPENING_TOKENS = 32


class Plan(NamedTuple):
    request: JsonObject
    """Checked, and without its messages."""
    prompt: TokenIds
    begun: str
    """What the prompt has already written of the reply."""
    response_template: bytes
    constraint: Constraint | None
    end_ids: tuple[int, ...]
    eos_ids: tuple[int, ...]
    defaults: JsonObject
    tokenizer: str
    images: tuple[str, ...] = ()
    """Their URLs. The relay's process has them already, and fills them in."""


class Lexicon(NamedTuple):
    pieces: list[bytes]
    special_ids: list[int]


def make_plan(
    tokenizers: Tokenizers,
    model: ChatModel,
    body: bytes,
    engine: str,
    response_template: str | None,
) -> Plan | UnservableError:
    """The error is returned. Raised, it would be logged as a fault."""
    try:
        return _plan(tokenizers, model, body, engine, response_template)
    except UnservableError as error:
        return error
    except AttributionError as error:
        if error.failure is AttributionFailure.UNSUPPORTED_CONTENT:
            return UnservableError(f"The token route cannot take this content. {error.detail}")
        if error.failure is AttributionFailure.NO_CHAT_TEMPLATE:
            return UnservableError("The tokenizer has no chat template. Pass --chat-template.")
        cause = error.detail or error.failure
        return UnservableError(f"The chat template cannot render this conversation: {cause}")


def lexicon_of(_: Tokenizers, model: ChatModel) -> Lexicon:
    # All is loaded by now. Each full collection would walk it, and hold a call up for 0.2 s.
    gc.freeze()
    gc.set_threshold(20_000)
    return Lexicon(model.vocabulary.all_pieces, model.vocabulary.special_ids())


def _plan(
    tokenizers: Tokenizers,
    model: ChatModel,
    body: bytes,
    engine: str,
    response_template: str | None,
) -> Plan:
    token_call = ENGINES[engine].token_call
    assert token_call
    request = without_pixels(checked(jsonio.loads(body), token_call.unsupported))
    prompt, request = given_ids(request), tokenizers.applied_to(request)
    defaults, tools = tokenizers.chat_template_kwargs or {}, offered_tools(request)
    if prompt is None:
        renderer = model.renderer_for(engine, request)
        rendering = renderer.render(request, defaults=defaults, check=False, labels=False)
        prompt = Encoder(rendering, model.vocabulary, {}).whole(_encoded_turns(model))
    key = jsonio.dumps([jsonio.fields_set(request, *TURN_FIELDS), defaults])
    syntax = _syntax(model, engine, key, response_template, with_tools=bool(tools))
    if isinstance(syntax, str):
        raise UnservableError(syntax)
    template = ResponseTemplate.of(syntax.response_template)
    begun = _begun(request, prompt, model, template)
    is_reasoning = ReplyParser(template, begun, tools).begins_in_reasoning
    constraint = constraint_of(request, syntax, begun, is_reasoning=is_reasoning)
    added, config = model.vocabulary.added, _generation_config(model.source)
    stated = config.get("eos_token_id")
    eos = [added.get(model.special_tokens.get("eos_token", ""))]
    eos += stated if isinstance(stated, list) else [stated]
    ends = [*eos, *map(added.get, syntax.terminators)]
    return Plan(
        without_ids(request) | {"messages": None},
        prompt,
        begun,
        syntax.response_template,
        constraint,
        _ids(ends),
        _ids(eos),
        config,
        model.source,
    )


def _ids(found: list[Any]) -> tuple[int, ...]:
    return tuple(sorted({token for token in found if isinstance(token, int)}))


def _begun(
    request: JsonObject, prompt: TokenIds, model: ChatModel, template: ResponseTemplate
) -> str:
    if not request.get("continue_final_message"):
        if request.get("add_generation_prompt") is False:
            return ""
        prompt = prompt[-_OPENING_TOKENS:]
    text = b"".join(model.vocabulary.pieces(prompt.tolist())).decode(errors="replace")
    return template.begun_turn(text)


@functools.lru_cache(8)
def _encoded_turns(_: ChatModel) -> LRUCache[bytes, TokenIds]:
    return LRUCache(_TURN_BYTES_KEPT, lambda ids: ids.nbytes + _ENTRY_BYTES)


@functools.lru_cache(256)
def _syntax(
    model: ChatModel, engine: str, key: bytes, given: str | None, *, with_tools: bool
) -> ReplySyntax | str:
    """Return the syntax, or why calls are refused."""
    settings, defaults = jsonio.loads(key)
    try:
        samples = SampleTurns(model, engine, settings, defaults, with_tools=with_tools)
        return samples.syntax(jsonio.load_object(given) if given else None)
    except AttributionError as error:
        cause = f"The chat template cannot render a sample turn: {error.detail or error.failure}"
    except UnreadableError as error:
        cause = str(error)
    refusal = (
        f"The token route cannot read this model's {'tool calls' if with_tools else 'replies'}. "
        f"{cause} Pass {'another' if given else 'a'} --response-template, check --chat-template, "
        "or, on vLLM or SGLang, serve without --token-route."
    )
    logger.error("%s", refusal)
    return refusal


@functools.cache
def _generation_config(source: str) -> JsonObject:
    from transformers import GenerationConfig

    try:
        return dict(GenerationConfig.from_pretrained(source).to_diff_dict())
    except OSError:  # Not every model has one.
        return {}
