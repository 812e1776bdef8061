"""The worker's CPU and the stored bytes for one long rollout, and for one ten times as long.

The calls are put into a new SQLite store as vLLM would have served them with Qwen3. What is timed
is the worker's own step: reading them, building the records, attributing them and storing them.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from tokentape.app.building import make_builder, make_tokenizers
from tokentape.app.settings import BuildSettings
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.schema import records
from tokentape.model import clock
from tokentape.model.capture import Capture
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import Document, JsonObject
from tokentape.model.names import new_id
from tokentape.tokenization.templates.vocabulary import Vocabulary

TOKENS_PER_TURN = 500
WORDS = [word for word in " ".join(topics.values()).split() if word.isalnum()]
# In a tool loop Qwen3 keeps all reasoning. After a user's message it drops it, which splits.
SHAPES = {"appending": "tool", "splitting": "user"}


class Measure(NamedTuple):
    records: int
    tokens: int
    seconds: float
    stored: int


def rollout(vocabulary: Vocabulary, role: str, turns: int, seed: int) -> Iterator[Exchange]:
    """Yield calls in which `role` follows each reply. No text occurs twice."""
    words = random.Random(seed)

    def prose(count: int) -> str:
        return " ".join(words.choices(WORDS, k=count))

    def ids(text: str) -> np.ndarray:
        return vocabulary.encode(text).ids

    opening, messages = "<|im_start|>assistant\n", [{"role": "user", "content": prose(300)}]
    prompt = ids(f"<|im_start|>user\n{messages[0]['content']}<|im_end|>\n{opening}")
    for turn in range(turns):
        reply: JsonObject = {"role": "assistant", "reasoning": prose(60), "content": prose(60)}
        answer = reply["content"]
        if role == "tool":
            arguments = {"query": prose(5)}
            function = {"name": "search", "arguments": json.dumps(arguments)}
            reply["tool_calls"] = [{"id": f"call_{turn}", "type": "function", "function": function}]
            written = json.dumps(function | {"arguments": arguments})
            answer += f"\n<tool_call>\n{written}\n</tool_call>"
        output = ids(f"<think>\n{reply['reasoning']}\n</think>\n\n{answer}<|im_end|>")
        yield exchange(messages, reply, prompt, output)
        kept = output if role == "tool" else ids(f"{answer}<|im_end|>")
        # The next message fills the conversation up to its length.
        room = (turn + 2) * TOKENS_PER_TURN - len(prompt) - len(kept) - len(output)
        body = prose(max(room, 10))
        messages += [reply, {"role": role, "content": body}]
        body = f"<tool_response>\n{body}\n</tool_response>" if role == "tool" else body
        asked = ids(f"\n<|im_start|>user\n{body}<|im_end|>\n{opening}")
        prompt = np.concatenate([prompt, kept, asked])


def exchange(
    messages: list[JsonObject], reply: JsonObject, prompt: np.ndarray, output: np.ndarray
) -> Exchange:
    generation = Generation(
        prompt_token_ids=prompt,
        token_ids=output,
        logprobs=-np.random.default_rng(len(prompt)).random(len(output)),
        finish_reason="tool_calls" if "tool_calls" in reply else "stop",
        stop_tokens=1,
        message=reply,
    )
    return Exchange(
        id=new_id("ex"),
        trajectory_id="rollout",
        protocol=Protocol.CHAT,
        model="policy",
        status=Status.COMPLETE,
        http_status=200,
        started_at=clock.now(),
        ended_at=clock.now(),
        request_body=Document.of({"messages": messages, "model": "policy", "temperature": 1.0}),
        response_body=Document.of({"choices": [{"index": 0, "message": reply}]}),
        generations=[generation],
        engine="vllm",
    )


def measure(settings: BuildSettings, role: str, turns: int, seed: int) -> Measure:
    vocabulary = make_tokenizers(settings).find(None, None).vocabulary
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "store.db"
        Database(f"sqlite:///{path}").close()
        empty = path.stat().st_size
        with closing(Database(f"sqlite:///{path}")) as database:
            ingester = Ingester(database)
            for call in rollout(vocabulary, role, turns, seed):
                ingester.ingest([Capture(call)])
            builder = make_builder(settings, database)
            began = time.process_time()
            builder.update("rollout")
            seconds = time.process_time() - began
            with database.reading() as connection:
                built = connection.execute(records.select().order_by("ordinal")).all()
        assert built, "no records were built"
        assert not any(row.attribution_failure for row in built)
        return Measure(len(built), built[-1].token_count, seconds, path.stat().st_size - empty)


def lab_tokenizer() -> str:
    command = [sys.executable, Path(__file__).parent.parent / "lab" / "lab", "tokenizers"]
    return subprocess.check_output(command, text=True).strip() + "/qwen3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100, help="of the shorter rollout")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    settings = BuildSettings(tokenizer=[lab_tokenizer()])
    began = time.process_time()
    make_tokenizers(settings).find(None, None)
    print(f"Loading the tokenizer, once in a process: {time.process_time() - began:.2f} s of CPU\n")
    print(f"Medians of {options.rounds} rounds:\n")
    print("| Rollout | Turns | Records | Final tokens | CPU, s | Stored, kB |\n" + "|---" * 6 + "|")
    sizes = (options.turns, options.turns * 10)
    for shape, role in SHAPES.items():
        rounds = [
            [measure(settings, role, turns, seed) for turns in sizes]
            for seed in range(options.rounds)
        ]
        short, long = (
            Measure(*map(statistics.median_low, zip(*measures, strict=True)))
            for measures in zip(*rounds, strict=True)
        )
        for turns, m in zip(sizes, (short, long), strict=True):
            cost = f"{m.seconds:.3f} | {m.stored / 1000:,.0f}"
            print(f"| {shape} | {turns:,} | {m.records:,} | {m.tokens:,} | {cost} |")
        ratios = f"{long.seconds / short.seconds:.1f} | {long.stored / short.stored:.1f}"
        print(f"| {shape}, ratio | 10 | | | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
