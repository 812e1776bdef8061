"""SGLang."""

from tokentape.engines.base import NO_EXTRAS, Engine, EvidenceRequest, Extras, Fetch
from tokentape.model.exchange import Protocol, TokenIds
from tokentape.model.jsonio import JsonObject, as_object, objects

_SGLEXT_FIELDS = {
    "return_input_ids_in_sglext": "input_ids",
    "return_output_ids_in_sglext": "output_ids",
    "return_routed_experts": "routed_experts",
}
_CHAT_ID_SWITCHES = ("return_input_ids_in_sglext", "return_output_ids_in_sglext")


class Sglang(Engine):
    name = "sglang"
    gives_evidence = True
    tokenize_path = "/v1/tokenize"

    def ask(
        self, protocol: Protocol, request: JsonObject, extras: Extras = NO_EXTRAS
    ) -> EvidenceRequest:
        return _SglangRequest(protocol, request, extras)

    def lacks_room(self, refusal: str) -> bool:
        # It has no code for this. vLLM shortens the reply instead.
        return refusal.startswith("Requested token count exceeds")

    def tokenize_request(self, chat_request: JsonObject) -> JsonObject:
        body = super().tokenize_request(chat_request)
        body.pop("add_generation_prompt", None)  # It would select another rendering than Chat's.
        return body

    def prompt_fields(self, request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
        return {"input_ids": ids} if request.get("input_ids") is None else None

    async def base_models(self, cards: list[JsonObject], fetch: Fetch) -> dict[str, str]:
        info = await fetch("/model_info")
        path = info.get("tokenizer_path") or info.get("model_path")
        # The one base model serves every name, known or not.
        return {"*": path} if isinstance(path, str) else {}


class _SglangRequest(EvidenceRequest):
    def __init__(self, protocol: Protocol, request: JsonObject, extras: Extras) -> None:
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
