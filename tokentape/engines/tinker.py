"""Tinker. It has only a token route, which its SDK calls."""

import re

from tokentape.engines.base import Description, Engine, Fetch
from tokentape.engines.given_ids import as_input
from tokentape.engines.token_calls import Order, TokenCall, UnservableError
from tokentape.engines.vllm import Vllm
from tokentape.model.exchange import TokenIds
from tokentape.model.jsonio import JsonObject, fields_set

_LENGTH_WITHOUT_CONTEXT = 4096


def is_checkpoint(model: object) -> bool:
    return bool(re.fullmatch(r"tinker://[^/]+/.+", str(model)))


def tokenizer_of(base_model: str) -> str:
    """As in the SDK, `org/model:variant` and `org/model/variant` have that of `org/model`."""
    return re.sub(r"^([\w-]+/[^/]+)/[^/]+$", r"\1", base_model.partition(":")[0])


class TinkerTokenCall(TokenCall):
    """`body` has the arguments of `SamplingClient.sample`, and `read` takes its result as JSON."""

    unsupported = (
        *("frequency_penalty", "presence_penalty", "logit_bias", "min_p", "min_tokens"),
        *("structured_outputs", "regex", "ebnf", "stop_regex", "allowed_token_ids", "bad_words"),
        *("use_beam_search", "prompt_logprobs", "thinking_token_budget", "lora_path"),
        "mm_processor_kwargs",
    )

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        request = order.request
        if request.get("repetition_penalty") not in (None, 1):
            raise UnservableError("Tinker cannot honour repetition_penalty.")
        # It takes ids or strings, never both. Given strings, a server may miss the end of the turn.
        stop_ids = sorted(self.ending_ids)
        sampling = fields_set(request, "temperature", "top_p", "seed")
        sampling |= {"top_k": request.get("top_k") or -1, "max_tokens": self._max_tokens()}
        if stop_ids or request.get("ignore_eos"):  # An empty list turns the EOS off too.
            sampling["stop"] = stop_ids
        self.path = "sample"
        self.body = {
            "num_samples": len(self.outputs),
            "sampling_params": sampling,
            "topk_sample_logprobs": order.top_logprobs,
        }

    def _max_tokens(self) -> int:
        """It needs a limit, and one that reaches past the context's end is lowered to that."""
        asked, room, size = self.order.max_tokens, self.order.room, len(self.order.prompt)
        if room is None:
            return _LENGTH_WITHOUT_CONTEXT if asked is None else asked
        if room < 1:
            raise UnservableError(
                f"This model's maximum context length is {size + room} tokens, and the prompt "
                f"has {size}."
            )
        return room if asked is None else min(asked, room)

    def _read(self, body: JsonObject) -> None:
        model = self.order.request.get("model")
        for output, sequence in zip(self.outputs, body["sequences"], strict=True):
            output.ids, output.finish_reason = sequence["tokens"], sequence["stop_reason"]
            output.logprobs = sequence["logprobs"] or []
            rows = sequence["topk_logprobs"] or ()
            output.top_logprobs = [[top[::-1] for top in row or ()] for row in rows]
            if stop := self.first_stop(output.ids):
                output.finish_reason, (count, output.stop) = "stop", stop
                del output.ids[count:], output.logprobs[count:], output.top_logprobs[count:]
            if is_checkpoint(model):
                output.weight_versions = [{"version": model, "start": 0, "end": len(output.ids)}]
        self.usage = {"prompt_tokens_details": {"cached_tokens": body["prompt_cache_hit_tokens"]}}


class Tinker(Engine):
    name = "tinker"
    title = "Tinker"
    gives_evidence = True
    has_completions = False
    # It renders nothing itself. vLLM's way suits most templates, and coding agents' requests.
    preprocessing = Vllm.preprocessing
    ids_advice = logprobs_advice = "Check that the service is one that the SDK supports."
    token_call = TinkerTokenCall

    def prompt_fields(self, request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
        return as_input(request, ids)

    async def describe(self, cards: list[JsonObject], fetch: Fetch) -> Description:
        tokenizers = {card["id"]: tokenizer_of(card["id"]) for card in cards}
        return Description(tokenizers, uses_model_defaults=False)
