"""What a request says about the weights, the input and the distribution that a reply came from.

A live test holds these lists against both engines' request models.
"""

from tokentape.model.exchange import GRAMMAR, EvidenceProblem
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects

SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_token_ids"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("allowed_token_ids", "bad_words", "thinking_token_budget", "repetition_detection"),
    *("watermark", "watermarking", "vllm_xargs", "custom_params", "stop_regex", "lora_path"),
    *("sampling_logprobs_mode", "media_io_kwargs", "mm_processor_kwargs", "images_config"),
    *("video_config", "max_dynamic_patch", "min_dynamic_patch", "use_audio_in_video"),
    "doc_split_options",
)
"""They are recorded as they were sent."""
PROGRAMS = ("custom_logit_processor",)
"""It is recorded only that there was one."""
GRAMMARS = ("structured_outputs", "json_schema", "regex", "ebnf")
"""With a format or a forced call, they are named under `grammar`. The request has their text."""
SEARCHES = ("use_beam_search",)
HIDDEN_INPUTS = ("prompt_embeds", "mm_payload", "session_params")
"""The model reads them, and the prompt's ids do not hold them."""


def settings_of(request: JsonObject, *, obeys_strict: bool) -> JsonObject:
    """`obeys_strict` is whether a strict tool constrains a call that the model chose to make."""
    settings = fields_set(request, *SETTINGS) | {
        name: True for name in PROGRAMS if request.get(name)
    }
    kinds = [name for name in GRAMMARS if request.get(name)]
    native = (as_object(request.get(name)).get("format") for name in ("text", "output_config"))
    for asked in objects([request.get("response_format"), *native]):
        kinds += [asked["type"]] if asked.get("type") not in (None, "text") else []
    choice, tools = request.get("tool_choice"), objects(request.get("tools"))
    choice = choice.get("type", "function") if isinstance(choice, dict) else choice
    if choice not in (None, "auto", "none"):
        kinds.append("tool_choice")
    elif obeys_strict and choice != "none":
        is_strict = any(as_object(tool.get("function", tool)).get("strict") for tool in tools)
        kinds += ["strict_tools"] * is_strict
    return settings | ({GRAMMAR: kinds} if kinds else {})


def problem_of(request: JsonObject) -> EvidenceProblem | None:
    """Return why no reply to this request is a sample under its prompt's ids, if none is."""
    if any(request.get(name) for name in SEARCHES):
        return EvidenceProblem.NOT_A_SAMPLE
    return EvidenceProblem.HIDDEN_INPUT if any(map(request.get, HIDDEN_INPUTS)) else None


def sampled_model(request: JsonObject) -> object:
    """SGLang takes an adapter in a field of its own too, and then ignores the model's name."""
    model, adapter = request.get("model"), request.get("lora_path")
    is_named = not adapter or adapter == model or ":" in str(model)
    return model if is_named else f"{model or ''}:{adapter}"
