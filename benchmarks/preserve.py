"""What `--preserve-history` adds to a turn, and the tokens that it saves a trainer.

An agent with 20 tools talks through `tokentape serve` to a stand-in for vLLM, which has Qwen3's
vocabulary and template. A turn's time is the agent's wait less the stand-in's own work.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
from transformers import AutoTokenizer

from benchmarks.worker import WORDS, lab_tokenizer
from tests.support.servers import Tape, as_process
from tests.support.toy_engine import ToyEngine
from tokentape.model.jsonio import JsonObject

TOKENS_PER_TURN = 500
TURNS_PER_QUESTION = 4


class Engine(ToyEngine):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.folder, self.seconds, self.sampled = folder, 0.0, ""
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def render(self, request: JsonObject) -> list[int]:
        return self._tokenizer.apply_chat_template(
            request["messages"], request.get("tools"), add_generation_prompt=True, return_dict=False
        )

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def _answer(self, seen: Any, reply: Any) -> None:
        began, send = time.perf_counter(), type(reply).send

        def send_timed(whole: JsonObject) -> None:
            body = orjson.dumps(whole)
            self.seconds = time.perf_counter() - began
            send(reply, body)

        reply.send = send_timed
        super()._answer(seen, reply)
        del reply.send


class Agent:
    """Sends every reply back as it came, so only the template can split the rollout."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._words, self._turn = engine, random.Random(0), 0
        self._tools = [self._tool(f"tool_{number}") for number in range(20)]
        self._messages = [{"role": "user", "content": self._prose(100)}]

    def take_turn(self, tape: Tape, outcome: str | None) -> float:
        """Return the milliseconds spent outside the engine."""
        self._turn += 1
        reply = {"role": "assistant", "reasoning_content": self._prose(100)}
        answer = reply["content"] = self._prose(30)
        following = {"role": "user", "content": self._prose(TOKENS_PER_TURN - 180)}
        if self._turn % TURNS_PER_QUESTION:
            function, name = {"name": "tool_0", "arguments": {"query": self._prose(5)}}, self._turn
            answer += f"\n<tool_call>\n{json.dumps(function)}\n</tool_call>"
            function["arguments"] = json.dumps(function["arguments"])
            reply["tool_calls"] = [{"id": f"call_{name}", "type": "function", "function": function}]
            following |= {"role": "tool", "tool_call_id": f"call_{name}"}
        sampled = f"<think>\n{reply['reasoning_content']}\n</think>\n\n{answer}<|im_end|>"
        self._engine.sampled = sampled
        request = {"model": "policy", "messages": self._messages, "tools": self._tools}
        body = orjson.dumps(request | {"say": {"pieces": [sampled], "message": reply}})
        began = time.perf_counter()
        response = tape.post("/t/rollout/v1/chat/completions", content=body).raise_for_status()
        seconds = time.perf_counter() - began - self._engine.seconds
        self.prompt_tokens = response.json()["usage"]["prompt_tokens"]
        # The token route makes call ids of its own.
        for call in response.json()["choices"][0]["message"].get("tool_calls") or []:
            reply["tool_calls"][0]["id"] = following["tool_call_id"] = call["id"]
        self._messages += [reply, following]
        was_preserved = "kv_transfer_params" in self._engine.seen[-1].json
        assert outcome is None or was_preserved == (outcome == "preserved"), "it fell back"
        return 1000 * seconds

    def _prose(self, count: int) -> str:
        return " ".join(self._words.choices(WORDS, k=count))

    def _tool(self, name: str) -> JsonObject:
        query = {"type": "string", "description": self._prose(20)}
        schema = {"type": "object", "properties": {"query": query}}
        function = {"name": name, "description": self._prose(80), "parameters": schema}
        return {"type": "function", "function": function}


@contextmanager
def serving(engine: Engine, folder: Path, *flags: str) -> Iterator[Tape]:
    options = ["--upstream", engine.url, "--tokenizer", engine.folder, "--data-dir", folder]
    with as_process(folder.with_suffix(".log"), *options, "--no-worker", *flags) as tape:
        yield tape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_000, help="where the timing begins")
    parser.add_argument("--turns", type=int, default=20, help="how many are timed")
    options = parser.parse_args()
    flag, times, stats = "--preserve-history", {}, {}
    with tempfile.TemporaryDirectory() as name, Engine(lab_tokenizer()) as engine:
        off, on = Path(name) / "off", Path(name) / "on"
        plain, agent = Agent(engine), Agent(engine)
        with serving(engine, off) as without, serving(engine, on, flag) as tape:

            def both() -> tuple[float, float]:
                return plain.take_turn(without, "as_sent"), agent.take_turn(tape, "preserved")

            plain.take_turn(without, None), agent.take_turn(tape, None)
            while agent.prompt_tokens < options.tokens:
                both()
            first = agent.prompt_tokens
            pairs = [both() for _ in range(options.turns)]
            times["Without the flag"], times["Ids in memory"] = zip(*pairs, strict=True)
            print(f"Timed from {first:,} to {agent.prompt_tokens:,} prompt tokens.\n")
            for label, server in (("Without the flag", without), ("With it", tape)):
                server.records("rollout")
                stats[label] = server.api("/stats")
        with serving(engine, on, flag, "--history-cache-mb=0") as tape:
            turns = [agent.take_turn(tape, "preserved") for _ in range(options.turns + 1)]
            times["Ids from the store"], times["First call after a restart"] = turns[1:], turns[:1]
    base = statistics.median(times["Without the flag"])
    print("| Turn | Median, ms | Slowest, ms | Added, ms |\n" + "|---" * 4 + "|")
    for label, values in times.items():
        median = statistics.median(values)
        print(f"| {label} | {median:,.1f} | {max(values):,.1f} | {median - base:,.1f} |")
    print("\n| Rollout | Calls | Records | Tokens | With a loss |\n" + "|---" * 5 + "|")
    for label, totals in stats.items():
        counts = (f"{totals[key]:,}" for key in ("exchanges", "records", "tokens", "loss_tokens"))
        print(f"| {label} | {' | '.join(counts)} |")


if __name__ == "__main__":
    main()
