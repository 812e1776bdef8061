"""Checking a Chat request, as the engine's Chat route would have. Its token route checks little."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, ValidationError

from tokentape.engines.base import Extras
from tokentape.engines.continuation import holds_other_media
from tokentape.engines.evidence import read_ids
from tokentape.engines.given_ids import ids_in
from tokentape.engines.token_calls import UnservableError
from tokentape.model.exchange import TokenIds
from tokentape.model.jsonio import JsonObject, as_object, objects

_UNSUPPORTED = (
    *("echo", "truncate_prompt_tokens", "add_special_tokens", "chat_template", "functions"),
    *("function_call", "audio", "prediction", "web_search_options"),
)
_Count = Annotated[int, Field(ge=0, lt=1 << 31)]
_Number = Annotated[float, Field(allow_inf_nan=False)]
_Text = Annotated[str, Field(min_length=1)]


class _Function(BaseModel):
    name: _Text
    parameters: JsonObject | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None
    tool_calls: list[_Tool] | None = None


class _Shape(BaseModel):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    chat_template_kwargs: JsonObject | None = None
    stream: StrictBool | None = None
    stream_options: JsonObject | None = None
    response_format: JsonObject | None = None
    structured_outputs: JsonObject | None = None


class _Settings(BaseModel):
    """Engines take "0.5" for 0.5 on Chat, so these go on as they are read here."""

    n: Annotated[int, Field(ge=1, le=1024)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: _Count | None = None
    temperature: _Number | None = None
    top_p: _Number | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: _Number | None = None
    frequency_penalty: _Number | None = None
    presence_penalty: _Number | None = None
    repetition_penalty: _Number | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    logit_bias: dict[str, _Number] | None = None
    stop: list[_Text] | None = None
    stop_token_ids: list[_Count] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=1024)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    token_route: Extras | None = None


def checked(request: JsonObject, unsupported: tuple[str, ...]) -> JsonObject:
    """Return the request with its settings in one spelling, or raise UnservableError."""
    if isinstance(stop := request.get("stop"), str):
        request = request | {"stop": [stop] if stop else None}
    try:
        _Shape.model_validate(request)
        request = request | _Settings.model_validate(request).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UnservableError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    named = [name for name in (*_UNSUPPORTED, *unsupported) if request.get(name)]
    if request.get("separate_reasoning") is False and not request.get("continue_final_message"):
        named.append("separate_reasoning: false")  # The parser here sees a prefill for itself.
    named += ["tools in a message"] * any(message.get("tools") for message in request["messages"])
    if named:
        raise UnservableError(f"The token route cannot honour {', '.join(named)}.")
    if request.get("top_logprobs") and not request.get("logprobs"):
        raise UnservableError("top_logprobs needs logprobs: true.")
    if request.get("continue_final_message") and request["messages"][-1]["role"] != "assistant":
        raise UnservableError("continue_final_message needs a last message by the assistant.")
    forced_tools(request)
    return request


def offered_tools(request: JsonObject) -> list[JsonObject]:
    return [] if request.get("tool_choice") == "none" else objects(request.get("tools"))


def forced_tools(request: JsonObject) -> list[JsonObject]:
    """Return the tools of which the model must call one, if it must."""
    choice, tools = request.get("tool_choice"), offered_tools(request)
    if choice in (None, "auto", "none"):
        return []
    if choice != "required":
        if as_object(choice).get("type", "function") != "function" or isinstance(choice, str):
            kind = as_object(choice).get("type", choice)
            raise UnservableError(f"The token route cannot honour the tool_choice {kind!r}.")
        name = as_object(as_object(choice).get("function")).get("name")
        tools = [tool for tool in tools if tool["function"]["name"] == name]
    if not tools:
        raise UnservableError("tool_choice asks for a tool that is not among the tools.")
    return tools


def constraining_field(request: JsonObject) -> str:
    """Return the field to name if this request's grammar cannot be honoured."""
    return "tool_choice" if forced_tools(request) else "response_format"


def given_ids(request: JsonObject) -> TokenIds | None:
    """Return the ids that are to stand for the messages, as either engine's Chat takes them."""
    if not (ids := ids_in(request)):
        return None
    if any(map(holds_other_media, request["messages"])):
        raise UnservableError("The token route cannot honour content other than text and images.")
    try:
        return read_ids(ids)
    except ValueError as error:
        raise UnservableError(f"The prompt's {error}.") from None
