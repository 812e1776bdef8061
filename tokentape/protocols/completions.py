"""OpenAI Completions."""

from typing import Any

from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject
from tokentape.protocols.base import Wire
from tokentape.protocols.choices import ChoicesAssembler, choice_count, error_body


def prompts_of(request: JsonObject) -> list[Any]:
    """Return the request's prompts, each a string or a list of ids."""
    prompt = request.get("prompt")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch and prompt else [prompt]


class CompletionsAssembler(ChoicesAssembler):
    def __init__(self, request: JsonObject) -> None:
        super().__init__(len(prompts_of(request)) * choice_count(request))

    def _merge_field(self, choice: JsonObject, key: str, value: Any) -> None:
        if key == "text":
            choice[key] = choice.get(key) or []
            choice[key].append(value)
        else:
            choice[key] = value

    def _complete(self, index: int, choice: JsonObject) -> JsonObject:
        return super()._complete(index, choice | {"text": "".join(choice.get("text") or [])})


COMPLETIONS = Wire(
    Protocol.COMPLETIONS, "/completions", CompletionsAssembler, error_body, default_output_limit=16
)
