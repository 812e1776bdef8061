"""vLLM's routes for token ids.

Completions is in every release, and passes every router. Only `/inference/v1/generate` takes images
and gives sampling masks and a stream's routed experts, and new releases open it only on request.
"""

import base64
import io
from itertools import zip_longest
from typing import Any

import numpy as np

from tokentape.engines.evidence import likeliest, read_ids
from tokentape.engines.token_calls import Order, Output, Score, TokenCall, UnservableError
from tokentape.model import jsonio
from tokentape.model.exchange import Experts, TokenIds
from tokentape.model.jsonio import JsonObject, fields_set

_GENERATE = "/inference/v1/generate"
_GRAMMARS = {"json_schema": "json", "ebnf": "grammar"}
_TEXT_KEPT = 256
_ECHO = b'"prompt_token_ids":['
_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "repetition_detection"),
    *("stop", "ignore_eos", "min_tokens", "bad_words", "skip_special_tokens"),
    *("include_stop_str_in_output", "thinking_token_budget", "watermarking", "stream_interval"),
)
_SERVING = ("model", "priority", "request_id", "cache_salt", "session_id", "user")


class VllmTokenCall(TokenCall):
    reasoning_field = "reasoning"
    unsupported = (
        *("use_beam_search", "prompt_logprobs", "logprob_token_ids", "routed_experts_prompt_start"),
        *("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text"),
        *("return_weight_versions", "mm_processor_kwargs"),
    )
    defers_grammar = True
    draw_fields = (*_SAMPLING, "vllm_xargs", "kv_transfer_params")
    penalizes_prompt = True
    processor_fields = ()

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        request, wants_experts = order.request, order.experts_from is not None
        is_generate = order.images or order.sampling_masks or (wants_experts and order.stream)
        sampling = fields_set(self._apply_defaults() if is_generate else request, *_SAMPLING)
        sampling |= {"logprobs": order.top_logprobs, "stop_token_ids": order.stop_token_ids}
        sampling["max_tokens"] = self.limit = self._max_tokens()
        if order.images and order.max_tokens is None:
            del sampling["max_tokens"]  # This route knows what they leave of the context.
        if grammar := order.grammar:
            name = _GRAMMARS.get(grammar.kind, grammar.kind)
            sampling["structured_outputs"] = {name: grammar.text}
        if order.experts_from:
            sampling["routed_experts_prompt_start"] = order.experts_from
        self.body = fields_set(request, *_SERVING, "kv_transfer_params") | {"stream": order.stream}
        self.body |= {"return_token_ids": True, "return_weight_versions": True}
        if order.stream:
            self.body["stream_options"] = {"include_usage": True}
        if is_generate:
            self.path = _GENERATE
            sampling["extra_args"] = request.get("vllm_xargs")
            self.body |= {"token_ids": order.prompt, "sampling_params": sampling}
            if parts := [{"type": "image_url", "url": url} for url in order.images]:
                self.body["content_parts"] = parts
        else:
            self.path = "/v1/completions"
            self.body |= sampling | fields_set(request, "vllm_xargs") | {"prompt": order.prompt}
            self.body["return_tokens_as_token_ids"] = bool(order.top_logprobs)

    def read(self, data: bytes) -> None:
        """The prompt comes back in full, and comparing its bytes is quicker than parsing them."""
        if len(data) > len(self.order.prompt) and (start := data.find(_ECHO)) >= 0:
            start += len(_ECHO) - 1
            if data.startswith(sent := jsonio.dumps(self.order.prompt), start):
                data = data[:start] + b"null" + data[start + len(sent) :]
        super().read(data)

    def unavailable(self, status: int) -> str | None:
        if self.path != _GENERATE or status not in (403, 404):
            return None
        advice = " Images need it: start vLLM with --enable-scale-out." * bool(self.order.images)
        return f"{self.path} answered HTTP {status}.{advice}"

    @staticmethod
    def says_paused(answer: bytes) -> bool:
        return b'"error"' in answer[:32] and b"Generation is paused" in answer

    @staticmethod
    def decode_experts(encoded: str, layers: int, per_token: int) -> Experts:
        experts: Experts = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
        return experts

    @staticmethod
    def scoring(weights: JsonObject, ids: TokenIds, start: int, top: int) -> tuple[str, JsonObject]:
        return "/v1/completions", weights | {"prompt": ids, "max_tokens": 1, "prompt_logprobs": top}

    @staticmethod
    def scores_in(response: Any, ids: TokenIds, start: int) -> list[Score]:
        rows = response["choices"][0]["prompt_logprobs"][start:]
        return [
            Score(
                float(row[str(token)]["logprob"]),
                # The given token is listed too, however unlikely it is.
                [each["logprob"] for each in row.values() if each["rank"] <= len(row)],
            )
            for token, row in zip(ids[start:].tolist(), rows, strict=True)
        ]

    def _max_tokens(self) -> int:
        """Unlike Chat, Completions takes no limit for a limit of 16."""
        order = self.order
        if order.max_tokens is not None:
            return int(order.max_tokens)
        limits = [n for n in (order.defaults.get("max_new_tokens"), order.room) if n is not None]
        if not limits:
            raise UnservableError("max_tokens is needed: the engine does not say its context size.")
        return int(max(min(limits), 1))  # The engine refuses a full context in its own words.

    def _read(self, body: JsonObject) -> None:
        for choice in body["choices"]:
            output = self.outputs[choice["index"]]
            if (ids := choice.get("token_ids")) is None and choice.get("text"):
                raise UnservableError("The engine, or a router before it, returns no token ids.")
            output.ids += ids or ()
            if logprobs := choice.get("logprobs"):
                self._read_logprobs(output, logprobs)
            if len(output.text) < _TEXT_KEPT:
                output.text += choice.get("text") or ""
            if prompt := choice.get("prompt_token_ids") or body.get("prompt_token_ids"):
                self.prompt_ids = read_ids(prompt)
                if self.order.images:
                    self._note_length(len(prompt))
            if mask := choice.get("sampling_mask"):
                output.sampling_mask += mask
            if finish := choice.get("finish_reason"):
                output.finish_reason, output.stop = finish, choice.get("stop_reason")
                output.weight_versions = choice.get("weight_versions")
                output.routed_experts = choice.get("routed_experts")
        if usage := body.get("usage"):
            self.usage = usage

    def _read_logprobs(self, output: Output, logprobs: JsonObject) -> None:
        count = self.order.top_logprobs
        if self.path == _GENERATE:
            entries = logprobs["content"] or []
            output.logprobs += [entry["logprob"] for entry in entries]
            rows = [{_name(top): top["logprob"] for top in e["top_logprobs"]} for e in entries]
            # Only the older releases cut the list, and only they spell the token.
            leading = [entry.get("token") for entry in entries]
        else:
            output.logprobs += logprobs["token_logprobs"]
            rows, leading = logprobs["top_logprobs"], []
        for row, token in zip_longest(rows, leading) if count else ():
            output.top_logprobs.append([pair[::-1] for pair in likeliest(row, count, token)])


def _name(entry: JsonObject) -> object:
    """Older releases spell the id as Completions does."""
    return entry.get("token") or f"token_id:{entry['token_id']}"
