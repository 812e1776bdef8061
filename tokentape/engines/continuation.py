"""Whether an engine can be sent the ids that it sampled as the beginning of its next prompt."""

from tokentape.engines.base import Engine
from tokentape.model import jsonio
from tokentape.model.exchange import NATURAL_FINISHES, Generation
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import calls_of, name_and_arguments

# With these, the prompt is not simply the messages and an opening for the next reply.
_RESHAPING = ("continue_final_message", "truncate_prompt_tokens", "add_special_tokens")
_TEXT_PARTS = ("text", "input_text", "output_text")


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


def holds_media(message: JsonObject) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    return any(as_object(part).get("type") not in _TEXT_PARTS for part in parts)


def is_finished(generation: Generation, request: JsonObject) -> bool:
    """Whether the agent was given all of a reply, as far as can be told without a tokenizer."""
    if generation.finish_reason not in NATURAL_FINISHES or isinstance(generation.stop_reason, str):
        return False
    calls = calls_of(generation.message)
    if calls and request.get("parallel_tool_calls") is False:
        return False  # The engine hides any further calls that the model made.
    arguments = (name_and_arguments(call)[1] or "{}" for call in calls)
    return all(jsonio.load_object(text) is not None for text in arguments)
