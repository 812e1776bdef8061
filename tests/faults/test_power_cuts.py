"""No reply ends before its entry is on the disk. The real sync is held, and a socket watched."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import recordings
from tests.support.disk import Disk
from tokentape.capture_store.ingest.journal import Journal

ENDS = re.compile(
    rb'"(finish|stop)_reason": ?"|\[DONE\]|message_stop|response\.(completed|incomplete)'
    rb'|"object": ?"response".*"status": ?"(completed|incomplete)"'
)


@pytest.mark.parametrize("stream", ["", "_stream"])
@pytest.mark.parametrize(
    ("protocol", "upstream_protocol"),
    [
        *((name, name) for name in ("chat", "completions", "messages", "responses")),
        *((name, "chat") for name in ("messages", "responses")),
    ],
)
def test_a_reply_ends_only_after_its_sync(
    upstream, start_tape, tmp_path, monkeypatch, protocol, upstream_protocol, stream
):
    asked = recordings.load(f"vllm/smol_{protocol}_plain{stream}")
    answer = recordings.load(f"vllm/smol_{upstream_protocol}_plain{stream}")
    upstream.answer = lambda _, reply: reply.replay(answer)
    # No drain may sync the entry in the relay's place.
    monkeypatch.setattr("tokentape.capture_store.ingest.recorder._BATCH_SECONDS", 600)
    tape = start_tape(upstream=upstream.url, native=protocol == upstream_protocol)
    disk, received = Disk(monkeypatch), bytearray()
    disk.free.clear()

    def call():
        with tape.stream("POST", asked.path, json=asked.request) as reply:
            assert reply.status_code == 200
            for data in reply.iter_raw():
                received.extend(data)

    with ThreadPoolExecutor() as threads:
        calling = threads.submit(call)
        try:
            assert disk.reached.wait(20)
            assert Journal(tmp_path / "data" / "journal").paths()
            with pytest.raises(TimeoutError):
                calling.result(0.1)
            assert tape.get("/healthz").is_success
            before = bytes(received)
        finally:
            disk.free.set()
        calling.result()

    assert not ENDS.search(before)
    assert stream or not before
    assert ENDS.search(received)
    assert disk.synced[:2] == ["file", "folder"]
