"""A stand-in for the Tinker service, for the real SDK. It says what a test tells it to.

`tests/live/test_tinker.py` runs the same code against a real server for this API.
"""

import threading

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from tests.support import vocabularies
from tests.support.token_engine import END, ids_of
from tests.support.upstream import Upstream

KEY = "tml-a-secret-key"
CHECKPOINT = "tinker://run:train:0/sampler_weights/step-1"


class TinkerService(Upstream):
    def __init__(self):
        super().__init__(answer=self._answer)
        self.model = str(vocabularies.folder("qwen3"))
        self.context_length, self.gives_top = 4096, True
        self.sessions, self.samplers = set(), {}
        self.failures = {}
        """By route, the status and body with which it answers instead."""
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.say("OK.", END)

    def say(self, *pieces):
        self.ids = ids_of(*pieces)

    def asked(self, route):
        return [seen.json for seen in self.seen if seen.path.endswith(route)]

    @property
    def sampling(self):
        return self.asked("asample")[-1]["sampling_params"]

    @property
    def prompt(self):
        return self.asked("asample")[-1]["prompt"]["chunks"][0]["tokens"]

    def _answer(self, seen, reply):
        route = seen.path.removeprefix("/api/v1/")
        if (key := seen.headers.get("x-api-key")) != KEY:
            status, body = 401, {"detail": f"The key {key} is not valid."}
        else:
            status, body = self.failures.get(route) or self._serve(route, seen)
        kind = "application/x-protobuf" if isinstance(body, bytes) else "application/json"
        reply.send(body, status, {"content-type": kind})

    def _serve(self, route, seen):
        match route.split("/"):
            case ["client", "config" | "dynamic_config"]:
                return 200, {"sample_cancel_enabled": True}
            case ["get_server_capabilities"]:
                served = {"model_name": self.model, "max_context_length": self.context_length}
                idle = {"model_name": "org/only-trained", "sampleable": False}
                return 200, {"supported_models": [served, idle]}
            case ["create_session"]:
                self.sessions.add(name := f"session{len(self.seen)}")
                return 200, {"type": "create_session", "session_id": name}
            case ["create_sampling_session"]:
                return self._create_sampler(seen.json)
            case ["samplers", name]:
                return 200, {"sampler_id": name, "base_model": self.model}
            case ["asample"]:
                if seen.json["sampling_session_id"] not in self.samplers:
                    return 404, {"detail": "Sampling session not found"}
                place = next(at for at, each in enumerate(self.seen) if each is seen)
                names = ["sequence"] * seen.json["num_samples"]
                return 200, {"request_id": str(place), "sample_sequence_ids": names}
            case ["retrieve_future"]:
                if not self.may_answer.wait(0.05):
                    return 408, {"queue_state": "active"}
                return 200, self._sample(self.seen[int(seen.json["request_id"])].json)
            case ["telemetry"]:
                return 200, {"status": "accepted"}
            case ["session_heartbeat"]:
                return 200, {"type": "session_heartbeat"}
        return 200, {}

    def _create_sampler(self, request):
        if request["session_id"] not in self.sessions:
            return 404, {"detail": "Session not found"}
        model = request.get("model_path") or request["base_model"]
        if model.endswith("missing"):
            return 404, {"detail": "No such checkpoint."}
        self.samplers[name := f"sampler{len(self.seen)}"] = model
        return 200, {"type": "create_sampling_session", "sampling_session_id": name}

    def _sample(self, request):
        settings = request["sampling_params"]
        ids = self.ids[: settings["max_tokens"]]
        ends = [at + 1 for at, token in enumerate(ids) if token in settings["stop"]]
        ids = np.array(ids[: min(ends, default=None)], np.int32)
        logprobs = (-ids / 2**20).astype(np.float32)
        sequence = proto.SampledSequence(
            stop_reason=proto.STOP_REASON_STOP if ends else proto.STOP_REASON_LENGTH,
            tokens=ids.tobytes(),
            logprobs=logprobs.tobytes(),
        )
        if self.gives_top and (k := request.get("topk_sample_logprobs")):
            top = sequence.topk_sampled_logprobs
            top.k, top.length = k, len(ids)
            top.token_ids = (ids[:, None] + np.arange(k)).astype(np.int32).tobytes()
            top.logprobs = (logprobs[:, None] - np.arange(k)).astype(np.float32).tobytes()
        sequences = [sequence] * request["num_samples"]
        result = proto.SampleResponse(sequences=sequences, prompt_cache_hit_tokens=3)
        return result.SerializeToString()
