"""What a request says about the weights, the input and the distribution that a reply came from.

A live test holds these lists against both engines' request models.
"""

from tokentape.model.exchange import GRAMMAR, EvidenceProblem
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects

IMAGE_SETTINGS = (
    *("media_io_kwargs", "mm_processor_kwargs", "images_config"),
    *("max_dynamic_patch", "min_dynamic_patch"),
)
"""They change what the model sees of an image."""
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
"""With these values, tokens are drawn from the model's own distribution."""
_CUTOFFS = ("top_p", "top_k", "min_p")
_PENALTIES = tuple(name for name in NEUTRAL if name.endswith("_penalty"))
_TOKEN_LISTS = ("allowed_token_ids", "bad_words")
_PROCESSORS = (
    *_TOKEN_LISTS,
    *("logit_bias", "min_tokens", "thinking_token_budget", "watermark", "watermarking"),
)
SETTINGS = (
    *NEUTRAL,
    *_PROCESSORS,
    *("seed", "n", "stop", "stop_token_ids", "stop_regex", "ignore_eos", "repetition_detection"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("vllm_xargs", "custom_params", "lora_path", "sampling_logprobs_mode"),
    *("video_config", "use_audio_in_video", "doc_split_options"),
    *IMAGE_SETTINGS,
)
"""They are recorded as they were sent."""
PROGRAMS = ("custom_logit_processor",)
"""It is recorded only that there was one."""
GRAMMARS = ("structured_outputs", "json_schema", "regex", "ebnf")
"""With a format or a forced call, they are named under `grammar`. The request has their text."""
SEARCHES = ("use_beam_search",)
HIDDEN_INPUTS = ("prompt_embeds", "mm_payload", "session_params")
"""The model reads them, and the prompt's ids do not hold them."""
_HIDDEN_PARTS = frozenset(f"{kind}_embeds" for kind in ("prompt", "image", "audio", "video"))


def settings_of(
    request: JsonObject, *, obeys_strict: bool, constrains_every_call: bool = False
) -> JsonObject:
    """The flags say whether a strict tool, or any, constrains a call that the model chose."""
    settings = fields_set(request, *SETTINGS) | {
        name: True for name in PROGRAMS if request.get(name)
    }
    kinds = [name for name in GRAMMARS if request.get(name)]
    native = (as_object(request.get(name)).get("format") for name in ("text", "output_config"))
    for asked in objects([request.get("response_format"), *native]):
        kinds += [asked["type"]] if asked.get("type") not in (None, "text") else []
    choice = request.get("tool_choice")
    choice = choice.get("type", "function") if isinstance(choice, dict) else choice
    if choice not in (None, "auto", "none"):
        kinds.append("tool_choice")
    elif obeys_strict and choice != "none":
        # SGLang also takes those of a system message.
        holders = [request, *objects(request.get("messages"))]
        tools = [tool for each in holders if "tools" in each for tool in objects(each["tools"])]
        if any(as_object(tool.get("function", tool)).get("strict") for tool in tools):
            kinds.append("strict_tools")
        elif tools and constrains_every_call:
            kinds.append("tool_parser")
    return settings | ({GRAMMAR: kinds} if kinds else {})


def truncates(sampling: JsonObject) -> bool:
    """Whether some tokens could not be drawn at all."""
    is_cut = any(_is_on(sampling, name) for name in _CUTOFFS)
    return is_cut or sampling.get("temperature") == 0 or any(map(sampling.get, _TOKEN_LISTS))


def changes_logits(sampling: JsonObject) -> bool:
    """Whether a grammar, a penalty or a processor came before the temperature."""
    is_penalized = any(_is_on(sampling, name) for name in _PENALTIES)
    return GRAMMAR in sampling or is_penalized or any(map(sampling.get, _PROCESSORS + PROGRAMS))


def _is_on(sampling: JsonObject, name: str) -> bool:
    value = sampling.get(name, NEUTRAL[name])
    return value != NEUTRAL[name] and (name, value) != ("top_k", 0)


def problem_of(request: JsonObject) -> EvidenceProblem | None:
    """Return why no reply to this request is a sample under its prompt's ids, if none is."""
    if any(request.get(name) for name in SEARCHES):
        return EvidenceProblem.NOT_A_SAMPLE
    is_hidden = any(map(request.get, HIDDEN_INPUTS)) or _has_embeddings(request)
    return EvidenceProblem.HIDDEN_INPUT if is_hidden else None


def _has_embeddings(request: JsonObject) -> bool:
    """vLLM knows such a content part by its type, or else by its key."""
    return any(
        str(part.get("type")) in _HIDDEN_PARTS or not _HIDDEN_PARTS.isdisjoint(part)
        for message in objects(request.get("messages") or request.get("input"))
        if isinstance(content := message.get("content"), list)
        for part in objects(content)
    )


def sampled_model(request: JsonObject) -> object:
    """SGLang takes an adapter in a field of its own too, and then ignores the model's name."""
    model, adapter = request.get("model"), request.get("lora_path")
    is_named = not adapter or adapter == model or ":" in str(model)
    return model if is_named else f"{model or ''}:{adapter}"


def base_and_adapter(model: object) -> tuple[str, str]:
    """SGLang names a LoRA as `base:adapter`."""
    base, _, adapter = str(model).partition(":")
    return base, adapter.strip()
