"""What `--token-route` costs beside the Chat route: CPU for a streamed token, and time for a turn.

Stand-ins for the engines have Qwen3's vocabulary and template. The servers are real processes.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import random
import socket
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import orjson
import psutil
import uvloop

from benchmarks import preserve
from benchmarks.loadtool import HOST, read_body, read_head
from benchmarks.worker import WORDS, lab_tokenizer
from tests.support.servers import as_process
from tests.support.token_engine import END, ids_of, text_of
from tokentape.model.jsonio import JsonObject

STREAMS, STEP_SECONDS, SHORT, LONG = 32, 0.01, 64, 576
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def sampled(count: int) -> list[int]:
    """Half is reasoning."""
    words = ids_of(" " + " ".join(random.Random(0).choices(WORDS, k=count)))[: count - 3]
    start, end, stop = ids_of("<think>", "</think>", END)
    return [start, *words[: count // 2], end, *words[count // 2 :], stop]


def vllm_events(ids: list[int], *, is_chat: bool) -> list[JsonObject]:
    head = {"id": "cmpl-1", "object": "chunk", "created": 1, "model": "policy"}
    events = []
    for at, token in enumerate(ids):
        text, finish = text_of([token]), "stop" if at == len(ids) - 1 else None
        entry = {"token": text, "logprob": -0.123456789, "bytes": [*text.encode()]}
        choice = {"index": 0, "finish_reason": finish, "token_ids": [token]}
        if is_chat:
            choice["delta"] = {"reasoning" if at <= len(ids) // 2 else "content": text}
            choice["logprobs"] = {"content": [entry | {"top_logprobs": []}]}
        else:
            scores = {"text_offset": [at], "token_logprobs": [-0.123456789], "tokens": [text]}
            choice |= {"text": text, "stop_reason": None, "prompt_token_ids": None}
            choice["logprobs"] = scores | {"top_logprobs": [{text: -0.123456789}]}
        events.append(head | {"choices": [choice]})
    if is_chat:
        events[0]["prompt_token_ids"] = [1]
    return [*events, head | {"choices": [], "usage": {"completion_tokens": len(ids)}}]


def sglang_events(ids: list[int], *, repeats: bool) -> list[JsonObject]:
    events = []
    for end in range(1, len(ids) + 1):
        shown = ids[0 if repeats else end - 1 : end]
        finish = {"type": "stop", "matched": ids[-1]} if end == len(ids) else None
        meta = {"id": "1", "finish_reason": finish, "weight_version": "1", "completion_tokens": end}
        meta["output_token_logprobs"] = [[-0.123456789, token, None] for token in shown]
        events.append({"text": text_of(shown), "output_ids": shown, "meta_info": meta})
    return events


def run_streaming_engine(listener: socket.socket, replies: dict[Any, list[bytes]]) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            (method, path, _), headers = await read_head(reader)
            await read_body(reader, headers, pieces := [])
            if method == "GET":
                writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{}")
                return
            request = orjson.loads(pieces[0][1])
            count = request.get("max_tokens") or request["sampling_params"]["max_new_tokens"]
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
            for event in replies[path, request["model"] == "incremental", count]:
                # As in a batching engine, all streams advance together.
                await asyncio.sleep(STEP_SECONDS - time.monotonic() % STEP_SECONDS + 0.001)
                writer.write(event)
            writer.write(b"data: [DONE]\n\n")

    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    uvloop.run(serve())


async def stream_all(url: str, model: str, count: int) -> None:
    async def one(number: int) -> None:
        messages = [{"role": "user", "content": f"Question {number} {time.time()}"}]
        request = {"model": model, "messages": messages, "tools": [TOOL], "max_tokens": count}
        body = orjson.dumps(request | {"stream": True})
        reader, writer = await asyncio.open_connection(HOST, int(url.rpartition(":")[2]))
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: %b\r\ncontent-length: %d\r\n\r\n"
        writer.write(head % (HOST.encode(), len(body)) + body)
        await read_body(reader, (await read_head(reader))[1], pieces := [])
        writer.close()
        stream = b"".join(data for _, data in pieces)
        assert b'"finish_reason":"stop"' in stream, stream[-500:]
        assert stream.count(b"data: ") > count - 4

    await asyncio.gather(*map(one, range(STREAMS)))


def cpu_for_a_token(tape: Any, model: str) -> float:
    """Return microseconds. The difference of two lengths leaves out what a call costs anyway."""

    def used() -> float:
        tape.api("/trajectories", limit=1)  # It drains the journal.
        server = psutil.Process(tape.process.pid)
        return sum(sum(p.cpu_times()[:2]) for p in (server, *server.children(recursive=True)))

    costs = []
    for count in (SHORT, LONG):
        before = used()
        uvloop.run(stream_all(tape.url, model, count))
        costs.append(used() - before)
    return 1e6 * (costs[1] - costs[0]) / (STREAMS * (LONG - SHORT))


def streamed_tokens(folder: Path, rounds: int) -> None:
    replies = {}
    for count in (SHORT, LONG):
        for key, events in {
            ("/v1/chat/completions", False): vllm_events(sampled(count), is_chat=True),
            ("/v1/completions", False): vllm_events(sampled(count), is_chat=False),
            ("/generate", False): sglang_events(sampled(count), repeats=True),
            ("/generate", True): sglang_events(sampled(count), repeats=False),
        }.items():
            replies[*key, count] = [b"data: %b\n\n" % orjson.dumps(event) for event in events]
    routes = {
        "Chat route": ("policy", "--engine=vllm"),
        "Token route, vLLM": ("policy", "--engine=vllm", "--token-route"),
        "Token route, SGLang": ("policy", "--engine=sglang", "--token-route"),
        "The same, incremental output": ("incremental", "--engine=sglang", "--token-route"),
    }
    with socket.create_server((HOST, 0), backlog=256) as listener, contextlib.ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        (engine := fork.Process(target=run_streaming_engine, args=(listener, replies))).start()
        stack.callback(engine.terminate)
        common = [f"--upstream=http://{HOST}:{listener.getsockname()[1]}", "--no-worker"]
        tapes, costs = {}, {name: [] for name in routes}
        for number, (name, (model, *flags)) in enumerate(routes.items()):
            flags += [*common, f"--tokenizer={lab_tokenizer()}", f"--data-dir={folder}/{number}"]
            tapes[name] = stack.enter_context(as_process(folder / f"{number}.log", *flags))
            uvloop.run(stream_all(tapes[name].url, model, SHORT))
        for _ in range(rounds):
            for name, tape in tapes.items():
                costs[name].append(cpu_for_a_token(tape, routes[name][0]))
    print("| Stream | CPU for a token, µs | Times the Chat route's | Range |\n" + "|---" * 4 + "|")
    for name, values in costs.items():
        ratios = [own / chat for own, chat in zip(values, costs["Chat route"], strict=True)]
        cells = f"{statistics.median(values):.0f} | {statistics.median(ratios):.2f}"
        print(f"| {name} | {cells} | {min(ratios):.2f} to {max(ratios):.2f} |")


class TurnEngine(preserve.Engine):
    """It also answers Completions, with the reply that the agent's last Chat request asked for."""

    def _answer(self, seen: Any, reply: Any) -> None:
        if seen.path != "/v1/completions":
            super()._answer(seen, reply)
            return
        began, prompt = time.perf_counter(), orjson.loads(seen.body)["prompt"]
        ids = self.encode(self.sampled)
        choice = {"index": 0, "text": self.sampled, "token_ids": ids, "prompt_token_ids": prompt}
        choice |= {"logprobs": {"token_logprobs": [-0.5] * len(ids), "top_logprobs": []}}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        body = orjson.dumps({"choices": [choice | {"finish_reason": "stop"}], "usage": usage})
        self.seconds = time.perf_counter() - began
        reply.send(body)


def turns(folder: Path, tokens: int, count: int) -> None:
    routes = {
        "Chat route": (),
        "Token route": ("--token-route",),
        "Chat route with `--preserve-history`": ("--preserve-history",),
        "Token route with `--preserve-history`": ("--token-route", "--preserve-history"),
    }
    with TurnEngine(lab_tokenizer()) as engine, contextlib.ExitStack() as stack:
        engine.context_length = 1 << 17
        tapes = [
            stack.enter_context(preserve.serving(engine, folder / f"turns{number}", *flags))
            for number, flags in enumerate(routes.values())
        ]
        agents = [preserve.Agent(engine) for _ in tapes]

        def each() -> list[float]:
            return [agent.take_turn(tape, None) for agent, tape in zip(agents, tapes, strict=True)]

        each()
        while agents[0].prompt_tokens < tokens:
            each()
        first, times = (
            agents[0].prompt_tokens,
            list(zip(*(each() for _ in range(count)), strict=True)),
        )
        assert len(tapes[-1].records("rollout")) == 1, "the history was not preserved"
    print(f"\nTimed from {first:,} to {agents[0].prompt_tokens:,} prompt tokens.\n")
    print("| Turn | Median, ms | Slowest, ms | Added, ms |\n" + "|---" * 4 + "|")
    for number, (name, values) in enumerate(zip(routes, times, strict=True)):
        median, base = statistics.median(values), statistics.median(times[number // 2 * 2])
        print(f"| {name} | {median:.1f} | {max(values):.1f} | {median - base:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of the streams")
    parser.add_argument("--tokens", type=int, default=32_000, help="where the turns' timing begins")
    parser.add_argument("--turns", type=int, default=20, help="how many are timed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.rounds:
            streamed_tokens(Path(name), options.rounds)
        if options.turns:
            turns(Path(name), options.tokens, options.turns)


if __name__ == "__main__":
    main()
