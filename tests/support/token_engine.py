"""The token routes of vLLM and SGLang, with Qwen3's vocabulary, saying what a test tells them to.

`test_recorded.py` and the live tests show that the real engines answer in these shapes.
"""

import base64
import io
import json

import numpy as np

from tests.support import vocabularies
from tests.support.upstream import Upstream

END = "<|im_end|>"
LAYERS, EXPERTS_PER_TOKEN = 3, 2


def ids_of(*pieces):
    vocabulary = vocabularies.chat_model("qwen3").vocabulary
    return [int(token) for piece in pieces for token in vocabulary.encode(piece).ids]


def text_of(ids, **options):
    return vocabularies.tokenizer("qwen3").decode(ids, **options)


def routing_of(ids):
    """Each token's experts follow from its id and place."""
    base = (np.array(ids) + np.arange(len(ids)))[:, None, None]
    return (base + np.arange(LAYERS * EXPERTS_PER_TOKEN).reshape(LAYERS, -1)) % 64


class TokenEngine(Upstream):
    def __init__(self, owner="vllm"):
        super().__init__(owner, self._answer, base_model=str(vocabularies.folder("qwen3")))
        self.context_length = 4096
        self.obeys_tags = self.skips_routing = True
        self.say("OK.", END)

    def say(self, *pieces, finish="stop", stop=None):
        self.ids, self.finish, self.stop = ids_of(*pieces), finish, stop

    @property
    def sampling(self):
        """The settings of the last request."""
        return _sampling(self.seen[-1].json)

    @property
    def prompt(self):
        return _prompt(self.seen[-1].json)

    def _answer(self, seen, reply):
        if seen.path not in ("/v1/completions", "/generate"):
            reply.send({"detail": "Not Found"}, 404)
            return
        ids, request = self.ids, seen.json
        ids = ids[:1] if _prompt(request) == [0] else ids
        if self.obeys_tags and r"\"value\":\"~\"" in seen.body.decode():
            ids = ids_of("~")
        stream = request["stream"]
        ends = range(1, len(ids) + 1) if stream and ids else [len(ids)]
        event = self._generate if seen.path == "/generate" else self._completion
        choices = range(_sampling(request).get("n", 1))
        events = [event(request, ids, index, end) for end in ends for index in choices]
        if seen.path == "/v1/completions":
            usage = {
                "prompt_tokens": len(_prompt(request)),
                "completion_tokens": len(ids) * len(choices),
            }
            whole = {"choices": [each["choices"][0] for each in events], "usage": usage}
            events = [*events, {"choices": [], "usage": usage}] if stream else [whole]
        if stream:
            reply.stream([_compact(each) for each in events])
        else:
            reply.send(_compact(events[0] if len(events) == 1 else events))

    def _completion(self, request, ids, index, end):
        new = ids[end - 1 : end] if request["stream"] else ids
        logprobs = {"token_logprobs": [-n / 1e6 for n in new], "top_logprobs": [{}] * len(new)}
        before, text = (text_of(ids[:n]).rstrip("\ufffd") for n in (end - len(new), end))
        choice = {
            "index": index,
            "text": text[len(before) :],
            "token_ids": new,
            "logprobs": logprobs,
        }
        if end == len(ids):
            choice |= {"finish_reason": self.finish, "stop_reason": self.stop}
            np.save(
                file := io.BytesIO(),
                self._rows(request, request.get("routed_experts_prompt_start"), ids),
            )
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return {"choices": [choice]}

    def _generate(self, request, ids, index, end):
        meta = {
            "finish_reason": None,
            "prompt_tokens": len(_prompt(request)),
            "completion_tokens": end,
        }
        meta["weight_version"] = self.version_at(end)
        meta["output_token_logprobs"] = [[-n / 1e6, n, None] for n in ids[:end]]
        if request.get("return_sampling_mask"):
            meta["output_token_sampling_mask"] = [[n, 7] for n in ids[:end]]
        if end == len(ids):
            matched = self.stop or (ids[-1] if self.finish == "stop" else None)
            meta["finish_reason"] = {"type": self.finish, "matched": matched}
            if request.get("return_routed_experts"):
                rows = self._rows(request, request["routed_experts_start_len"], ids).astype("<i4")
                meta["routed_experts"] = base64.b64encode(rows.tobytes()).decode()
        known = len(vocabularies.tokenizer("qwen3"))
        said = {"text": text_of([n * (n < known) for n in ids[:end]]), "output_ids": ids[:end]}
        return said | {"meta_info": meta, "index": index}

    def version_at(self, _):
        return "default"

    def _rows(self, request, start, ids):
        return routing_of([*_prompt(request), *ids[:-1]])[start if self.skips_routing else 0 :]


def _compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def _sampling(request):
    return request.get("sampling_params", request)


def _prompt(request):
    return request.get("input_ids") or request["prompt"]
