"""SGLang's route for token ids, `/generate`."""

import base64
import re
from typing import Any

import numpy as np

from tokentape.engines.evidence import read_ids
from tokentape.engines.sampling import base_and_adapter
from tokentape.engines.token_calls import Order, Output, Score, TokenCall
from tokentape.model import jsonio
from tokentape.model.exchange import Experts, TokenIds
from tokentape.model.jsonio import JsonObject, as_object, fields_set, without_nulls
from tokentape.protocols.choices import error_body

_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "logit_bias", "custom_params", "watermark"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop", "no_stop_trim", "ignore_eos", "skip_special_tokens"),
)
_SERVING = (
    *("model", "lora_path", "custom_logit_processor", "rid", "priority", "extra_key", "cache_salt"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "session_id"),
)
TOO_LONG = "Requested token count exceeds"
_SIZES = re.compile(rf"{TOO_LONG}.*?length (?:of|is) (\d+) tokens.*? (\d+) tokens from the input")
_ANY_LENGTH = 1 << 24
_IDS = b'"output_ids":['
_ECHO = b'"prompt_token_ids":['
_UNFINISHED = b'"finish_reason":null'


class SglangTokenCall(TokenCall):
    stop_field = "matched_stop"
    stops_under_ignore_eos = False
    unsupported = (
        *("stop_regex", "session_params", "task", "return_hidden_states", "return_meta_info"),
        *("return_routed_experts", "routed_experts_start_len", "return_sampling_mask"),
        *("return_prompt_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
        *("return_cached_tokens_details", "return_spec_tokens_details", "sampling_logprobs_mode"),
    )
    # A bootstrap room pairs one prefill with one decode.
    draw_fields = (*_SAMPLING, "custom_logit_processor", "bootstrap_room")
    processor_fields = (
        "mm_processor_kwargs",
        "images_config",
        "max_dynamic_patch",
        "min_dynamic_patch",
    )

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        request = self._apply_defaults()
        renamed = {
            "sampling_seed": request.get("seed"),
            "min_new_tokens": request.get("min_tokens"),
        }
        sampling = fields_set(request, *_SAMPLING) | without_nulls(renamed)
        # Its default is 128 tokens, and a router drops the null that would lift that.
        rest = _ANY_LENGTH if order.room is None else max(order.room, 1)
        self.limit = rest if order.max_tokens is None else order.max_tokens
        sampling["max_new_tokens"] = self.limit
        if order.images and order.max_tokens is None and order.room is not None:
            # Only the engine knows what they leave. A router would have hidden the room too.
            sampling["max_new_tokens"] = None
        if order.stop_token_ids:
            sampling["stop_token_ids"] = order.stop_token_ids
        if order.grammar:
            sampling[order.grammar.kind] = order.grammar.text
        self.path = "/generate"
        self.body = fields_set(request, *_SERVING) | {
            "input_ids": order.prompt,
            "sampling_params": sampling,
            "stream": order.stream,
            "return_logprob": True,
            "top_logprobs_num": order.top_logprobs,
        }
        self.body |= _adapter(request)
        if order.images:
            self.body |= {"image_data": order.images, "return_prompt_token_ids": True}
            self.body |= fields_set(request, *self.processor_fields)
        if order.experts_from is not None:
            self.body["return_routed_experts"] = True
            self.body["routed_experts_start_len"] = order.experts_from
        if order.sampling_masks:
            self.body["return_sampling_mask"] = True
        self._may_skim = len(self.outputs) == 1 and not request.get("logprobs")
        self._skimmed: int | None = None
        """How many bytes of the id list are read, once events are seen to repeat it."""
        self._version = b""
        """An event that lacks these bytes may name other weights, and is parsed."""
        self._sampled = [0] * len(self.outputs)
        self._wholes = 0

    def read(self, data: bytes) -> None:
        """By default each event repeats the whole reply, and parsing them all is quadratic."""
        if (known := self._skimmed) is not None and (start := data.find(_IDS)) >= 0:
            start += len(_IDS)
            end = data.find(b"]", start + known)
            if data.find(_UNFINISHED, end) >= 0 and data.find(self._version, end) >= 0:
                new = data[start + known : end].removeprefix(b",")
                self.outputs[0].ids += jsonio.loads(b"[%b]" % new)
                self._skimmed = end - start
                return
        if self.order.images and self.prompt_ids is not None:  # Each event has it again.
            before, found, rest = data.partition(_ECHO)
            data = before + found + rest[rest.find(b"]") :] if found else data
        super().read(data)

    def room_in(self, refusal: str) -> int | None:
        """A router hides the context's size, and speculative decoding reserves some of it."""
        sizes = _SIZES.search(refusal) if self.order.max_tokens is None else None
        return int(sizes[1]) - int(sizes[2]) if sizes else None

    @staticmethod
    def decode_experts(encoded: str, layers: int, per_token: int) -> Experts:
        numbers = np.frombuffer(base64.b64decode(encoded), "<i4")
        return numbers.reshape(-1, layers, per_token).astype(np.int16)

    @staticmethod
    def scoring(weights: JsonObject, ids: TokenIds, start: int, top: int) -> tuple[str, JsonObject]:
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        # The first token from there on gets no score.
        body |= {"logprob_start_len": start - 1, "top_logprobs_num": top}
        return "/generate", weights | _adapter(weights) | body

    @staticmethod
    def scores_in(response: Any, ids: TokenIds, start: int) -> list[Score]:
        meta = response["meta_info"]
        scores = meta["input_token_logprobs"][1:]
        if [score[1] for score in scores] != ids[start:].tolist():
            raise ValueError("it scored other ids")
        rows = (meta.get("input_top_logprobs") or [None])[1:] or [[]] * len(scores)
        pairs = zip(scores, rows, strict=True)
        return [Score(float(score[0]), [top[0] for top in row or ()]) for score, row in pairs]

    def _read(self, body: JsonObject) -> None:
        meta, ids = body["meta_info"], body["output_ids"]
        index = body.get("index", 0) if self.order.stream else self._wholes
        self._wholes += 1
        output, total = self.outputs[index], meta["completion_tokens"]
        if self.order.images and self.prompt_ids is None:
            if prompt := body.get("prompt_token_ids"):
                self.prompt_ids = read_ids(prompt)
            self._note_length(len(prompt or ()) or meta.get("prompt_tokens") or self.prompt_length)
        if self._may_skim and output.ids and len(ids) >= total:
            self._skimmed = len(jsonio.dumps(ids)) - 2
            self._version = jsonio.dumps(fields_set(meta, "weight_version"))[1:-1]
        if version := meta.get("weight_version"):
            _note_version(output, version, total, self.order.stream)
        if not output.ids or len(ids) >= total:
            output.text = body.get("text") or ""
        elif len(output.ids) < 64:
            output.text += body.get("text") or ""
        _update(output.ids, ids, total)
        scores = meta.get("output_token_logprobs") or ()
        _update(output.logprobs, [score[0] for score in scores], total)
        _update(output.scored_ids, [score[1] for score in scores], total)
        if rows := meta.get("output_top_logprobs"):
            _update(output.top_logprobs, [[top[:2] for top in row] for row in rows], total)
        if mask := meta.get("output_token_sampling_mask"):
            _update(output.sampling_mask, mask, total)
        self._sampled[index] = total
        if finish := meta.get("finish_reason"):
            self._finish(output, finish, meta)

    def _finish(self, output: Output, finish: JsonObject, meta: JsonObject) -> None:
        status = finish.get("status_code")
        if finish["type"] == "abort" and isinstance(status, int):
            self.error = error_body(status, "", str(finish.get("message")))
            self.error["error"]["code"] = status
            return
        output.finish_reason, output.stop = finish["type"], finish.get("matched")
        output.routed_experts = meta.get("routed_experts")
        output.weight_versions = meta.get("weight_versions") or output.weight_versions
        cached = as_object(self.usage.get("prompt_tokens_details")).get("cached_tokens")
        self.usage = {
            "prompt_tokens": meta.get("prompt_tokens"),
            "completion_tokens": sum(self._sampled),
            "prompt_tokens_details": {"cached_tokens": cached or meta.get("cached_tokens", 0)},
        }


def _adapter(request: JsonObject) -> JsonObject:
    _, name = base_and_adapter(request.get("model"))
    return {"lora_path": name} if name else {}


def _update(held: list[Any], last: list[Any], total: int) -> None:
    """An event has the last of a choice's `total` entries: all of them, or only the new ones."""
    held[max(total - len(last), 0) :] = last


def _note_version(output: Output, version: str, total: int, is_stream: bool) -> None:
    """Before 0.5.19 there are no spans, but each event names the weights of its time."""
    spans = output.weight_versions = output.weight_versions or []
    if not spans or spans[-1]["version"] != version:
        if spans:
            spans[-1]["end"] = len(output.ids)
        # A whole response does not say since when they were in use.
        spans.append({"version": version, "start": len(output.ids) if is_stream else None})
    spans[-1]["end"] = total
