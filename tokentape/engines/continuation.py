"""Whether an engine can be sent the ids that it sampled as the beginning of its next prompt."""

from enum import StrEnum

from tokentape.engines.base import Engine
from tokentape.engines.images import image_urls
from tokentape.engines.token_calls import UnservableError
from tokentape.model import jsonio
from tokentape.model.exchange import NATURAL_FINISHES, Generation
from tokentape.model.images import MediaKind, is_data_url, kind_of
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import TEXT_PARTS, calls_of, name_and_arguments

# With these, the prompt is not simply the messages and an opening for the next reply.
_RESHAPING = ("continue_final_message", "truncate_prompt_tokens", "add_special_tokens")
_TEXT_PARTS = [kind for kind, field in TEXT_PARTS.items() if field == "text"]


class Miss(StrEnum):
    """Why `--preserve-history` sent no ids."""

    FIRST_TURN = "first_turn"
    NO_MATCH = "no_match"
    AMBIGUOUS = "ambiguous"
    REPLY_EDITED = "reply_edited"
    UNFINISHED_TURN = "unfinished_turn"
    HISTORY_REMOVED = "history_removed"
    MEDIA = "media"
    UNSUPPORTED_REQUEST = "unsupported_request"
    CONTEXT_FULL = "context_full"
    REFUSED = "refused"
    ENGINE_UNSUPPORTED = "engine_unsupported"
    IDS_IGNORED = "ids_ignored"
    PROBE_FAILED = "probe_failed"
    NO_TOKENIZER = "no_tokenizer"
    TEMPLATE_MISMATCH = "template_mismatch"
    NO_SEAM = "no_seam"
    STORE_UNAVAILABLE = "store_unavailable"
    FAULT = "fault"


def takes_ids(engine: Engine, request: JsonObject) -> bool:
    """Whether ids can stand for the messages of this Chat request."""
    messages = objects(request.get("messages"))
    return engine.gives_evidence and not (
        not messages
        or messages != request["messages"]
        or any(message.get("tools") for message in messages)
        or any(request.get(name) for name in _RESHAPING)
        or request.get("add_generation_prompt") is False
        or engine.prompt_fields(request, []) is None
    )


def holds_other_media(message: JsonObject) -> bool:
    """Whether it has a part that is neither text nor an image for the model to look at."""
    content, takes_images = message.get("content"), message.get("role") != "assistant"
    return not all(
        part.get("type") in _TEXT_PARTS or (takes_images and kind_of(part) is MediaKind.IMAGE)
        for part in map(as_object, content if isinstance(content, list) else ())
    )


def media_obstacle(engine: Engine, request: JsonObject) -> str | None:
    """Say why this request's media rule out continuing it, even over the token route."""
    if any(map(holds_other_media, objects(request.get("messages")))):
        return "A part is neither text nor an image that was shown to the model."
    try:
        urls = image_urls(engine.token_call, request)
    except UnservableError as error:
        return str(error)
    if not all(map(is_data_url, urls)):
        return "An image is sent by address, where another may stand on each turn."
    return None


def is_finished(generation: Generation, request: JsonObject) -> bool:
    """Whether the agent was given all of a reply, as far as can be told without a tokenizer."""
    if generation.finish_reason not in NATURAL_FINISHES or isinstance(generation.stop_reason, str):
        return False
    calls = calls_of(generation.message)
    if calls and request.get("parallel_tool_calls") is False:
        return False  # The engine hides any further calls that the model made.
    arguments = (name_and_arguments(call)[1] or "{}" for call in calls)
    return all(jsonio.load_object(text) is not None for text in arguments)
