"""How long one large call holds up the other streams of a proxy.

    python -m benchmarks.stalls

A second stream gets an event every 5 ms. Its longest wait is counted only as far as the proxy
used the processor in it, until the large call is in SQL. What was stored is then checked.
"""

import argparse
import base64
import io
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import orjson

from tests.support.servers import as_process
from tests.support.upstream import Reply, Seen, Upstream
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database

TOKENS, TOP = 32_768, 20
CONTEXT, LAYERS, EXPERTS = 131_072, 48, 8
HELLO = [{"role": "user", "content": "Hello"}]
RANDOM = np.random.default_rng(0)


class Case(NamedTuple):
    path: str
    request: dict
    reply: dict | list[dict]
    """A list is a stream."""
    flags: tuple[str, ...] = ()
    stored: str = "token_ids"
    engine: str = "vllm"


def scored(token: int, top: int) -> dict:
    def entry(token: int, logprob: float) -> dict:
        return {
            "token": f"token_id:{token}",
            "logprob": logprob,
            "bytes": [32, 119, 111, 114, 100],
        }

    logprobs = np.sort(RANDOM.exponential(4, top or 1))
    tops = [entry(token + rank, -float(logprobs[rank])) for rank in range(top)]
    return entry(token, -float(logprobs[0])) | {"top_logprobs": tops}


def reply(prompt: int, tokens: int, *, stream: bool, top: int = 0, **own: object) -> dict | list:
    ids = RANDOM.integers(150_000, size=tokens).tolist()
    head = {"id": "chatcmpl-1", "model": "m"}
    echo = {"prompt_token_ids": RANDOM.integers(150_000, size=prompt)}
    usage = {"usage": {"prompt_tokens": prompt, "completion_tokens": tokens}}

    def choice(part: str, ids: list[int], finish: str | None) -> dict:
        evidence = {"logprobs": {"content": [scored(i, top) for i in ids]}, "token_ids": ids}
        said = {"index": 0, part: {"content": " word" * len(ids)}, "finish_reason": finish}
        return head | {"choices": [said | evidence | (own if finish else {})]}

    if not stream:
        return choice("message", ids, "stop") | echo | usage
    chunks = [choice("delta", [i], "stop" if n == tokens else None) for n, i in enumerate(ids, 1)]
    return [chunks[0] | echo, *chunks[1:], head | {"choices": []} | usage]


def top_logprobs(*, stream: bool) -> Case:
    answer = reply(100, TOKENS, stream=stream, top=TOP)
    flags = (f"--top-logprobs={TOP}",)
    return Case("chat/completions", {"messages": HELLO}, answer, flags, "top_logprobs")


def experts(engine: str) -> Case:
    rows = RANDOM.integers(128, size=(CONTEXT - 1, LAYERS, EXPERTS), dtype=np.uint8)
    if engine == "vllm":
        np.save(file := io.BytesIO(), rows)
        answer = reply(CONTEXT - 8, 8, stream=False, routed_experts=text(file.getvalue()))
    else:
        last = {"choices": [], "sglext": {"routed_experts": text(rows.astype("<i4").tobytes())}}
        answer = [*reply(CONTEXT - 8, 8, stream=True), last]
    flags = (f"--routed-experts={EXPERTS}",)
    return Case("chat/completions", {"messages": HELLO}, answer, flags, "routed_experts", engine)


def screenshots(path: str) -> Case:
    def picture() -> dict:
        data = text(os.urandom(1 << 20))
        if path == "messages":
            source = {"type": "base64", "media_type": "image/png", "data": data}
            return {"type": "image", "source": source}
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    turns = [("user", [picture()]) if n % 2 == 0 else ("assistant", "Next.") for n in range(59)]
    messages = [{"role": role, "content": content} for role, content in turns]
    return Case(path, {"messages": messages, "max_tokens": 99}, reply(40_000, 8, stream=True))


def many_messages(count: int) -> Case:
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"{n}"} for n in range(count - 1)]
    return Case("messages", {"messages": messages, "max_tokens": 99}, reply(count, 8, stream=True))


def text(data: bytes) -> str:
    return base64.b64encode(data).decode()


CASES: dict[str, Callable[[], Case]] = {
    "Top 20 over 32k tokens, streamed": lambda: top_logprobs(stream=True),
    "Top 20 over 32k tokens, whole": lambda: top_logprobs(stream=False),
    "Experts at 128k tokens, vLLM, whole": lambda: experts("vllm"),
    "Experts at 128k tokens, SGLang, streamed": lambda: experts("sglang"),
    "30 screenshots of 1 MiB, Chat": lambda: screenshots("chat/completions"),
    "30 screenshots of 1 MiB, Messages": lambda: screenshots("messages"),
    "20,000 messages, Messages": lambda: many_messages(20_000),
}


def written(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def answering(case: Case) -> Callable:
    is_stream = isinstance(case.reply, list)
    events = [b"data: %b\n\n" % written(chunk) for chunk in case.reply] if is_stream else []
    whole = b"" if is_stream else written(case.reply)

    def answer(seen: Seen, out: Reply) -> None:
        if seen.path == "/generate":  # The call that counts SGLang's layers.
            meta = {"completion_tokens": 1, "finish_reason": {"type": "length"}}
            meta["routed_experts"] = text(bytes(4 * LAYERS * EXPERTS))
            out.send(written({"output_ids": [1], "meta_info": meta}))
        elif "x-witness" in seen.headers:
            out.begin()
            while not time.sleep(0.005):
                out.event(b'{"choices":[{"index":0,"delta":{"content":"."}}]}')
        elif is_stream:
            out.begin()
            for event in [*events, b"data: [DONE]\n\n"]:
                for start in range(0, len(event), 1 << 20):
                    out.write(event[start : start + (1 << 20)])
            out.end()
        else:
            out.send(whole)

    return answer


@contextmanager
def witnessed(url: str, pid: int) -> Iterator[list[float]]:
    waits, is_over = [], threading.Event()

    def clocks() -> np.ndarray:
        return np.array([time.monotonic(), time.clock_gettime(~pid << 3 | 2)])

    def watch(events: Iterator[bytes]) -> None:
        last = clocks()
        while next(events) and not is_over.is_set():
            waits.append(min((now := clocks()) - last))
            last = now

    request = {"model": "m", "messages": HELLO, "stream": True}
    options = {"json": request, "headers": {"x-witness": "1"}, "timeout": 300}
    with httpx.stream("POST", f"{url}/v1/chat/completions", **options) as stream:
        watcher = threading.Thread(target=watch, args=[stream.iter_raw()])
        watcher.start()
        try:
            yield waits
        finally:
            is_over.set()
            watcher.join()


def peak_mb(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10


def measure(case: Case) -> tuple[float, int]:
    body = written(case.request | {"model": "m", "stream": isinstance(case.reply, list)})
    with tempfile.TemporaryDirectory() as folder, Upstream(case.engine, answering(case)) as engine:
        engine.model, case = "m", case._replace(reply=[])
        options = [f"--upstream={engine.url}", f"--data-dir={folder}", "--no-worker", *case.flags]
        with as_process(Path(folder, "log"), *options) as tape:
            pid = tape.process.pid
            with witnessed(tape.url, pid) as waits:
                idle = peak_mb(pid)
                with tape.stream("POST", f"/t/a/v1/{case.path}", content=body, timeout=300) as got:
                    sum(map(len, got.raise_for_status().iter_raw()))
                tape.get("/api/v1/trajectories/a", timeout=300).raise_for_status()
            grown = peak_mb(pid) - idle
        with closing(Database(next(Path(folder).glob("*.db")))) as store, store.reading() as sql:
            ((generation,),) = (e.generations for e in queries.list_exchanges(sql, "a"))
    if generation.evidence_problem or getattr(generation, case.stored) is None:
        raise SystemExit(f"{case.stored} were not stored: {generation.evidence_problem}")
    return max(waits), grown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    only = parser.parse_args().only
    print("| Call | Longest stall, s | Proxy memory added, MB |\n|---|---|---|")
    for name in (name for name in CASES if only in name):
        stall, grown = measure(CASES[name]())
        print(f"| {name} | {stall:.2f} | {grown:,} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
