"""A model with a real distribution over 400 tokens, behind vLLM's Chat and Completions."""

import zlib

import numpy as np

from tests.support import toy

SIZE = 400


class ToyModel:
    def __init__(self):
        self.weights, self.noise, self.mode, self.default_temperature = 0, 0.0, "raw", 1.0
        self._random = np.random.default_rng(0)

    def logprobs(self, ids, temperature=1):
        """They depend on every token before, and on the weights."""
        seed = zlib.crc32(np.array([self.weights, *ids]).tobytes())
        logits = np.random.default_rng(seed).normal(0, 5, SIZE)
        logits = (logits + self._random.normal(0, self.noise, SIZE)) / temperature
        return (logits - np.logaddexp.reduce(logits)).tolist()

    def answer(self, seen, reply):
        request = seen.json
        if "prompt_logprobs" in request:
            ids, count = request["prompt"], request["prompt_logprobs"]
            rows = [self._row(ids[:at], ids[at], count) for at in range(1, len(ids))]
            reply.send({"choices": [{"prompt_logprobs": [None, *rows]}]})
            return
        prompt = request.get("prompt") or toy.prompt_ids(request["messages"])
        ids, logprobs = self._sample(prompt, request)
        whole = toy.completion(request, {"content": "x"}, "length", ids=(prompt, ids))
        scores = {"content": [{"token": "", "logprob": logprob} for logprob in logprobs]}
        if "prompt" in request:
            scores = {"token_logprobs": logprobs, "top_logprobs": []}
        whole["choices"][0]["logprobs"] = scores
        reply.send(whole)

    def _sample(self, prompt, request):
        temperature, ids, reported = request.get("temperature", self.default_temperature), [], []
        for _ in range(request["max_tokens"]):
            drawn_from = self.logprobs([*prompt, *ids], temperature)
            token = int(self._random.choice(SIZE, p=np.exp(drawn_from)))
            own = self.logprobs([*prompt, *ids]) if self.mode == "raw" else drawn_from
            ids.append(token)
            reported.append(own[token])
        return ids, reported

    def _row(self, before, token, count):
        logprobs = self.logprobs(before)
        ranked = np.argsort(logprobs)[::-1].tolist()
        listed = {token, *ranked[:count]}
        return {n: {"logprob": logprobs[n], "rank": ranked.index(n) + 1} for n in listed}
