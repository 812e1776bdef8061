"""The settings that a response repeats. Open Responses requires every one of them."""

from tokentape.model.jsonio import JsonObject, as_object, without_nulls
from tokentape.protocols.responses.request import SCHEMA_NAME

# The numbers are the protocol's defaults. Those that the engine applied are not known here.
_DEFAULTS: JsonObject = {
    "model": "",
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "store": True,
    "background": False,
    "metadata": {},
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "top_logprobs": 0,
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning")),
    **dict.fromkeys(("max_tool_calls", "user", "safety_identifier", "prompt_cache_key")),
}
# Whatever was asked for, these are what was done.
_FIXED: JsonObject = {"truncation": "disabled", "service_tier": "default"}
_FUNCTION = dict.fromkeys(("description", "parameters", "strict"))
_SCHEMA_FORMAT = {"name": SCHEMA_NAME, "description": None, "strict": False}


def settings(request: JsonObject, tools: list[JsonObject]) -> JsonObject:
    given = without_nulls(request)
    echoed = {key: given.get(key, usual) for key, usual in _DEFAULTS.items()} | _FIXED
    echoed["tools"] = [_FUNCTION | tool if tool["type"] == "function" else tool for tool in tools]
    if echoed["reasoning"] is not None:
        echoed["reasoning"] = {"effort": None, "summary": None} | echoed["reasoning"]
    if (choice := as_object(echoed["tool_choice"])).get("type") == "allowed_tools":
        echoed["tool_choice"] = {"mode": "auto"} | without_nulls(choice)
    text = without_nulls(as_object(given.get("text")))
    shape = {"type": "text"} | without_nulls(as_object(text.get("format")))
    shape = _SCHEMA_FORMAT | shape if shape["type"] == "json_schema" else shape
    return echoed | {"text": text | {"format": shape}}
