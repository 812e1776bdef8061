"""What the store takes when each turn adds a screenshot and resends the rest, in each protocol.

A screenshot is random bytes behind a PNG's signature, so that nothing can compress it.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import toy
from tests.support.screenshots import AGENTS
from tests.support.servers import as_process, wait_until
from tests.support.upstream import Reply, Seen, Upstream

TARGET_BYTES, IMAGE_TOKENS = 60e6, 1000


def answer(seen: Seen, reply: Reply) -> None:
    turns = sum(message["role"] == "user" for message in seen.json["messages"])
    prompt = ([1, *[9] * IMAGE_TOKENS, 3, 20, 2] * turns)[:-2]
    whole = toy.completion(seen.json, {"content": "OK."}, ids=(prompt, [20, 2]))
    reply.stream(toy.chunks(whole)) if seen.json.get("stream") else reply.send(whole)


def measure(protocol: str, pictures: list[bytes], folder: Path) -> int:
    with Upstream(answer=answer) as engine:
        engine.answer = lambda seen, reply: (engine.seen.clear(), answer(seen, reply))
        options = (f"--upstream={engine.url}", f"--data-dir={folder / 'data'}")
        with as_process(folder / "log", *options) as tape:
            began = time.monotonic()
            AGENTS[protocol]("policy").run(tape, "shots", pictures, ["Next."] * len(pictures))
            wait_until(lambda: len(tape.records("shots")[-1]["images"]) == len(pictures))
            seconds, (record,) = time.monotonic() - began, tape.records("shots")
            assert [
                tape.get(f"/api/v1/images/{i['sha256']}").content for i in record["images"]
            ] == (pictures)
            cpu = sum(psutil.Process(tape.process.pid).cpu_times()[:2])
    size = sum(path.stat().st_size for path in (folder / "data").rglob("*") if path.is_file())
    print(f"{protocol}: {size / 1e6:.1f} MB of store, {seconds:.0f} s, {cpu:.0f} s of proxy CPU")
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--protocol", choices=AGENTS, action="append")
    protocols = parser.parse_args().protocol or AGENTS
    pictures = [b"\x89PNG\r\n\x1a\n" + random.Random(n).randbytes(10**6 - 8) for n in range(50)]
    sizes = []
    for protocol in protocols:
        with tempfile.TemporaryDirectory() as folder:
            sizes.append(measure(protocol, pictures, Path(folder)))
    if max(sizes) >= TARGET_BYTES:
        raise SystemExit(f"The target of under {TARGET_BYTES / 1e6:.0f} MB is missed.")


if __name__ == "__main__":
    main()
