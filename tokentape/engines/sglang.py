"""SGLang."""

import re

from tokentape.engines.base import (
    Description,
    Engine,
    EvidenceRequest,
    Extras,
    Fetch,
    OwnFields,
    fetch_if_quick,
)
from tokentape.engines.given_ids import as_input
from tokentape.engines.preprocessing import (
    FUNCTION_FIELDS,
    Preprocessing,
    dumped_tool,
    with_calls_as,
    with_reasoning_as,
)
from tokentape.engines.sampling import base_and_adapter
from tokentape.engines.sglang_tokens import TOO_LONG, SglangTokenCall
from tokentape.model.exchange import Experts, Protocol, TokenIds
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects
from tokentape.model.marked import relabelled
from tokentape.model.record import SpanKind

_SGLEXT_FIELDS = {
    "return_input_ids_in_sglext": "input_ids",
    "return_output_ids_in_sglext": "output_ids",
    "return_routed_experts": "routed_experts",
}
_BEFORE_IDS = re.compile(r"0\.([1-4]\.|5\.(\d|1[0-2])\b)")
_BEFORE_SGLEXT = re.compile(r"0\.5\.1?\d\b")
_BEFORE_PARSER_GRAMMARS = re.compile(r"0\.5\.(1[0-5]|\d)\b")
_EBNF_PARSERS = ("glm47", "flint")
_XGRAMMAR_PARSERS = ("kimi_k3", "inkling", "ergo")
_SERVER_FIELDS = (
    *("version", "sampling_defaults", "router_manager"),
    *("tool_call_parser", "grammar_backend"),
)
_CHAT_ID_SWITCHES = ("return_input_ids_in_sglext", "return_output_ids_in_sglext")


class _Preprocessing(Preprocessing):
    separator = " "
    appends_prefill = always_parses_arguments = prefers_template = True

    def expects_parts(self, template: str, loops_over_content: bool) -> bool:
        is_multimodal = any(word in template for word in ("image", "audio", "video", "vision"))
        return is_multimodal or loops_over_content

    def message(self, message: JsonObject, parts: bool) -> JsonObject:
        message = with_calls_as(message, ("id", "index", "type", "function"), ("name", "arguments"))
        return with_reasoning_as(message, "reasoning_content") | self._content(message, parts)

    def tools(self, request: JsonObject) -> list[JsonObject] | None:
        choice = request.get("tool_choice")
        chosen = as_object(as_object(choice).get("function")).get("name")
        tools = [
            dumped_tool(tool, (*as_object(tool.get("function")), "description", *FUNCTION_FIELDS))
            for tool in objects(request.get("tools"))
        ]
        kept = [t for t in tools if choice != "none" and chosen in (None, t["function"]["name"])]
        return kept or None

    def arguments(self, request: JsonObject) -> JsonObject:
        reasoning, thinking = as_object(request.get("reasoning")), request.get("thinking")
        effort = reasoning.get("effort") or request.get("reasoning_effort")
        thinks = (reasoning.get("enabled") or None) if effort is None else effort != "none"
        if isinstance(thinking, dict):
            thinks = thinking.get("type") != "disabled"
        implied = {} if thinks is None else {"thinking": thinks, "enable_thinking": thinks}
        return implied | super().arguments(request | {"reasoning_effort": effort})

    def encoder_arguments(self, arguments: JsonObject) -> JsonObject:
        # It heeds one switch, which is off by default, and calls DeepSeek's own encoders.
        switches = dict.fromkeys(("thinking", "enable_thinking"), bool(arguments.get("thinking")))
        return arguments | switches | {"as_deepseek_does": True}

    def last_message(self, message: JsonObject) -> JsonObject:
        is_text = message["role"] == "assistant" and isinstance(message["content"], str)
        if is_text and "reasoning_content" not in message:
            return {"role": "user", "content": relabelled(message["content"], SpanKind.USER)}
        return message


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    gives_evidence = True
    tokenize_path = "/v1/tokenize"
    health_path = "/ping"  # Its /health samples a token, and its /ready fails during a pause.
    withholds_versions = True
    preprocessing = _Preprocessing()
    ids_advice = (
        "Pass --token-route. Its own Chat streams have ids only from 0.5.20 on, and "
        "sglang-router drops them."
    )
    logprobs_advice = (
        "Start SGLang with --reasoning-parser or --tool-call-parser. With neither, a stream loses "
        "the logprobs of tokens that have no text."
    )
    token_call = SglangTokenCall
    processes_raw_logprobs = True
    shapes_experts = truncates_processed_logprobs = False

    def __init__(self, *, by_tokens: bool = False) -> None:
        super().__init__(by_tokens=by_tokens)
        self._server: JsonObject = {}
        self._parents: JsonObject = {}

    @property
    def lacks_sglext(self) -> bool:
        """Releases before 0.5.20 have other switches, and only for a whole reply."""
        return bool(_BEFORE_SGLEXT.match(str(self._server.get("version"))))

    def _own_switches(
        self, protocol: Protocol, request: JsonObject, extras: Extras
    ) -> EvidenceRequest:
        return _SglangRequest(self, protocol, request, extras)

    @staticmethod
    async def is_behind(fetch: Fetch) -> bool:
        return "model_path" in await fetch("/get_model_info")

    @staticmethod
    def own_fields(response: JsonObject, choice: JsonObject, index: int) -> OwnFields:
        def experts(extras: Extras) -> Experts:
            shape = (extras.expert_layers, extras.experts_per_token)
            return SglangTokenCall.decode_experts(encoded, *shape)

        extension, meta = as_object(response.get("sglext")), as_object(choice.get("meta_info"))
        outputs = extension.get("output_ids")
        own = outputs[index : index + 1] if isinstance(outputs, list) else []
        if isinstance(scores := meta.get("output_token_logprobs"), list):
            own.append(
                [score[1] if isinstance(score, list) and score[1:] else None for score in scores]
            )
        # What stands beside the choices is the first one's.
        encoded = (
            meta.get("routed_experts") or (not index and extension.get("routed_experts")) or ""
        )
        return OwnFields(
            extension.get("input_ids"),
            [choice.get("response_token_ids"), *own],
            choice.get("matched_stop"),
            None if index else as_object(response.get("metadata")).get("weight_versions"),
            meta.get("output_top_logprobs"),
            experts if encoded else None,
            are_experts_shared=not meta.get("routed_experts"),
        )

    @staticmethod
    def listed_name(model: object) -> object:
        return base_and_adapter(model)[0]

    def weights_fields(self, protocol: Protocol, request: JsonObject) -> JsonObject:
        """It lists an adapter under its bare name, and samples the base model for that name."""
        model = request.get("model")
        if not (parent := self._parents.get(str(model))) or request.get("lora_path"):
            return {}
        takes_path = protocol in (Protocol.CHAT, Protocol.COMPLETIONS)
        return {"lora_path": model} if takes_path else {"model": f"{parent}:{model}"}

    def constrains_every_call(self) -> bool:
        server = self._server
        has_xgrammar = server.get("grammar_backend", "xgrammar") == "xgrammar"
        parsers = _EBNF_PARSERS + _XGRAMMAR_PARSERS * has_xgrammar
        is_older = _BEFORE_PARSER_GRAMMARS.match(str(server.get("version")))
        return server.get("tool_call_parser") in parsers and not is_older

    def lacks_room(self, refusal: str) -> bool:
        # It has no code for this. vLLM shortens the reply instead.
        return refusal.startswith(TOO_LONG)

    def tokenize_request(self, chat_request: JsonObject) -> JsonObject:
        body = super().tokenize_request(chat_request)
        body.pop("add_generation_prompt", None)  # It would select another rendering than Chat's.
        return body

    def prompt_fields(self, request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
        return as_input(request, ids)

    async def describe(self, cards: list[JsonObject], fetch: Fetch) -> Description:
        self._parents = {str(card.get("id")): card.get("parent") for card in cards}
        # sglang-router passes on only the older names of these routes.
        info = await fetch("/model_info") or await fetch("/get_model_info")
        path = info.get("tokenizer_path") or info.get("model_path")
        # Its scheduler answers this one, and no call is to wait for a scheduler that is busy.
        if (said := await fetch_if_quick(fetch, "/get_server_info")) is not None:
            self._server = fields_set(said, *_SERVER_FIELDS)
        self._server |= fields_set(info, "tool_call_parser")  # Newer releases say it here too.
        server = self._server
        is_router, version = server.get("router_manager"), server.get("version")
        return Description(
            # The one base model serves every name, known or not.
            {"*": path} if isinstance(path, str) else {},
            server.get("sampling_defaults", "model") == "model",
            ("logit_bias", "cache_salt", "custom_params") if is_router else (),
            "behind sglang-router" if is_router else version and str(version),
            None if self.by_tokens else self._missing_ids(),
        )

    def _missing_ids(self) -> str | None:
        if self._server.get("router_manager"):
            fault = "is a router that drops token ids on Chat"
        elif _BEFORE_IDS.match(str(self._server.get("version"))):
            fault = "is too old to give token ids on Chat"
        elif self.lacks_sglext:
            fault = "is too old to give token ids in Chat streams"
        else:
            return None
        return f"{fault}. Pass --token-route."


class _SglangRequest(EvidenceRequest):
    def __init__(
        self, engine: Sglang, protocol: Protocol, request: JsonObject, extras: Extras
    ) -> None:
        super().__init__()
        # `return_token_ids` is refused on a Chat stream.
        for switch in _CHAT_ID_SWITCHES if protocol is Protocol.CHAT else ["return_token_ids"]:
            self._turn_on(request, switch)
        self._ask_for_logprobs(protocol, request)
        self._ask_for_usage(request)
        if extras.experts_per_token:
            self._turn_on(request, "return_routed_experts")
        # Top tokens come with their ids only in the meta info, which only whole Chat replies have.
        has_meta_info = protocol is Protocol.CHAT and not request.get("stream")
        if engine.lacks_sglext and has_meta_info:
            self._turn_on(request, "return_prompt_token_ids")
            self._turn_on(request, "return_meta_info")
        if extras.top_logprobs and has_meta_info and "logprobs" in self.switches:
            self._ask_for_top(protocol, extras.top_logprobs)
            self._turn_on(request, "return_meta_info")

    def hide(self, body: JsonObject) -> bool:
        switches = self.switches
        choices = objects(body.get("choices"))
        if extension := as_object(body.get("sglext")):
            ours = [field for switch, field in _SGLEXT_FIELDS.items() if switch in switches]
            body["sglext"] = {key: value for key, value in extension.items() if key not in ours}
            # With several choices, it lists empty statistics wherever it has this object anyway.
            if all(value == [] for value in body["sglext"].values()):
                del body["sglext"]
                if not choices and not body.get("usage"):
                    return False
        if not choices:
            return not (body.get("usage") and "stream_options" in switches)
        is_evidence_only = "logprobs" in switches and _only_carries_logprobs(choices)
        for choice in choices:
            if "logprobs" in switches and "logprobs" in choice:
                choice["logprobs"] = None
            if "return_meta_info" in switches:
                choice.pop("meta_info", None)
            if "return_prompt_token_ids" in switches:
                choice.pop("prompt_token_ids", None)
            if "return_token_ids" in switches:
                choice.pop("token_ids", None)
                choice.pop("prompt_token_ids", None)
        return not is_evidence_only


def _only_carries_logprobs(choices: list[JsonObject]) -> bool:
    return all(
        choice.get("logprobs")
        and not choice.get("finish_reason")
        and isinstance(choice.get("delta"), dict)
        and all(value is None for value in choice["delta"].values())
        for choice in choices
    )
