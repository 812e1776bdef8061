"""The upstream client, against servers that write exactly the given bytes."""

import asyncio
import gzip
import socket
import ssl
import struct
import threading
from contextlib import asynccontextmanager, closing, suppress

import pytest
import trustme
import uvloop

from tokentape.proxy.upstreams import connections
from tokentape.proxy.upstreams.connections import (
    Connections,
    NotSentError,
    SilenceError,
    UpstreamError,
)

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
ZIPPED = gzip.compress(b"hello")


@pytest.fixture(params=[uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def run(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


class Server:
    def __init__(self, pieces, hangs_up):
        self.pieces, self.hangs_up = pieces, hangs_up
        self.heads, self.connections, self.written = [], 0, 0
        self.was_left = asyncio.Event()

    async def serve(self, reader, writer):
        self.connections += 1
        with suppress(asyncio.IncompleteReadError, OSError):
            while not (self.hangs_up and self.heads):
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                for piece in self.pieces:
                    writer.write(piece)
                    await writer.drain()
                    self.written += len(piece)
                    await asyncio.sleep(0)
        writer.close()
        self.was_left.set()


@asynccontextmanager
async def serving(*pieces, hangs_up=False, tls=None):
    server = Server(pieces, hangs_up)
    listener = await asyncio.start_server(server.serve, "127.0.0.1", 0, ssl=tls)
    port = listener.sockets[0].getsockname()[1]
    client = Connections(f"http{'s' if tls else ''}://127.0.0.1:{port}")
    try:
        yield server, client
    finally:
        client.close_idle()
        listener.close()


async def get(client, headers=()):
    with await client.request("GET", b"/", list(headers), b"") as response:
        return response.status, await response.read()


@pytest.mark.parametrize("bytewise", [False, True])
@pytest.mark.parametrize(
    "answer",
    [
        HELLO,
        CHUNKED + b"2;note\r\nhe\r\n3\r\nllo\r\n0\r\nContent-Encoding: trailer\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\nContent-Encoding: br\r\n\r\n" + HELLO,
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(ZIPPED), ZIPPED),
    ],
    ids=["length", "chunks", "interim", "until-close", "gzip"],
)
def test_every_framing_gives_the_body(run, answer, bytewise):
    async def main():
        pieces = [bytes([byte]) for byte in answer] if bytewise else [answer]
        async with serving(*pieces, hangs_up=True) as (_, client):
            return await get(client)

    assert run(main()) == (200, b"hello")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "closed the connection"),
        (HELLO[:-1], "closed the connection"),
        (CHUNKED + b"5\r\nhello\r\n", "closed the connection"),
        (b"SSH-2.0\r\n", "not valid HTTP"),
        (CHUNKED + b"zz\r\n", "not valid HTTP"),
        (OK + b"Content-Encoding: br\r\n\r\n", "compressed"),
        (OK + b"Content-Encoding: gzip\r\n\r\nhello", "not valid HTTP"),
    ],
)
def test_a_broken_answer_is_never_taken_for_a_whole_one(run, answer, cause):
    async def main():
        async with serving(answer, hangs_up=True) as (_, client):
            await get(client)

    with pytest.raises(UpstreamError, match=cause):
        run(main())


@pytest.mark.parametrize(
    ("answer", "idle_seconds", "expected"),
    [
        (HELLO, 600, 1),
        (HELLO, 0, 3),
        (HELLO.replace(OK, OK + b"Connection: close\r\n"), 600, 3),
        (HELLO + HELLO.replace(b"hello", b"stray"), 600, 3),
    ],
    ids=["kept", "too-old", "told-to-close", "stray-response"],
)
def test_only_a_clean_and_fresh_connection_is_used_again(
    run, monkeypatch, answer, idle_seconds, expected
):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", idle_seconds)

    async def main():
        async with serving(answer) as (server, client):
            return [await get(client) for _ in range(3)], server.connections

    assert run(main()) == ([(200, b"hello")] * 3, expected)


def test_a_connection_that_closes_as_it_is_used_again_costs_no_call(run, monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 600)

    async def answer_once(_, reader, writer):
        with suppress(asyncio.IncompleteReadError, OSError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(HELLO)
            await reader.readuntil(b"\r\n\r\n")
        writer.close()

    async def main():
        async with serving() as (_, client):
            return [await get(client) for _ in range(3)]

    monkeypatch.setattr(Server, "serve", answer_once)
    assert run(main()) == [(200, b"hello")] * 3


async def post(client, body=b"call"):
    with await client.request("POST", b"/", [], body) as response:
        return await response.read()


@pytest.mark.parametrize("size", [4, 8 << 20])
@pytest.mark.parametrize("is_secure", [False, True])
def test_a_call_that_meets_the_close_of_an_idle_connection_is_sent_again(
    run, tmp_path, monkeypatch, is_secure, size
):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 600)
    tls = server_tls(tmp_path, monkeypatch) if is_secure else None
    is_idle, is_closed = threading.Event(), threading.Event()

    def answer(listener):
        for length in (4, size):
            peer = listener.accept()[0]
            with tls.wrap_socket(peer, server_side=True) if tls else peer as peer:
                with peer.makefile("rb") as file:
                    while file.readline().strip():
                        pass
                    assert len(file.read(length)) == length
                peer.sendall(HELLO)
                is_idle.wait(60)
                if tls:  # Say goodbye, and wait for none.
                    peer.setblocking(False)
                    with suppress(OSError):
                        peer.unwrap()
            is_closed.set()

    async def main(listener):
        client = Connections(f"http{'s' if tls else ''}://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        await post(client)
        is_idle.set()
        is_closed.wait(60)  # This blocks the loop, which so writes before it learns of the close.
        try:
            return await post(client, bytes(size))
        finally:
            client.close_idle()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run(main(listener)) == b"hello"


@pytest.mark.parametrize("resets", [False, True])
def test_a_call_that_the_server_has_read_is_not_sent_again(run, monkeypatch, resets):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 600)
    calls = []

    async def drop_the_second(_, reader, writer):
        calls.append(await reader.readuntil(b"call"))
        writer.write(HELLO)
        calls.append(await reader.readuntil(b"call"))
        linger = struct.pack("ii", resets, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.transport.abort()

    async def main():
        async with serving() as (_, client):
            await post(client)
            with pytest.raises(UpstreamError) as raised:
                await post(client)
            return raised.type

    monkeypatch.setattr(Server, "serve", drop_the_second)
    assert (run(main()), len(calls)) == (UpstreamError, 2)


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_body_that_nobody_reads_holds_the_server_back(run, tmp_path, monkeypatch, is_secure):
    megabytes = [bytes(1 << 20)] * 64
    tls = server_tls(tmp_path, monkeypatch) if is_secure else None

    async def main():
        head = OK + b"Content-Length: %d\r\n\r\n" % (64 << 20)
        async with serving(head, *megabytes, tls=tls) as (server, client):
            with await client.request("GET", b"/", [], b"") as response:
                for _ in range(2000):
                    await asyncio.sleep(0)
                for _ in range(3):  # It is not the server that is silent.
                    client.count_silence(60, 1)
                return server.written, len(await response.read())

    written_meanwhile, read = run(main())

    assert written_meanwhile < 32 << 20
    assert read == 64 << 20


@pytest.mark.parametrize(
    ("answer", "allowed"),
    [(b"", 40), (CHUNKED, 40), (CHUNKED + b"1\r\na\r\n", 10)],
    ids=["before-the-head", "before-the-body", "in-the-body"],
)
def test_silence_is_allowed_for_longer_before_the_body_than_in_it(run, answer, allowed):
    async def main():
        async with serving(answer) as (server, client):
            call, seconds = asyncio.create_task(get(client)), -1
            while server.written != len(answer) or not server.heads:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.02)
            while not call.done() and seconds < 100:
                client.count_silence(1, 40)
                seconds += 1
                await asyncio.wait([call], timeout=0.001)
            await asyncio.wait_for(server.was_left.wait(), 60)
            return seconds, type(call.exception())

    assert run(main()) == (allowed, SilenceError)


def test_the_kernel_probes_a_quiet_connection_within_a_minute(run):
    async def main():
        async with serving(HELLO) as (_, client):
            await get(client)
            (connection,) = client._opened
            option = connection.tcp.get_extra_info("socket").getsockopt
            names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
            idle, interval, count = (option(socket.IPPROTO_TCP, name) for name in names)
            return option(socket.SOL_SOCKET, socket.SO_KEEPALIVE), idle + interval * count

    assert run(main()) == (1, 60)


@pytest.mark.parametrize("answer", [b"", CHUNKED], ids=["before-the-head", "in-the-body"])
def test_a_cancelled_call_hangs_up(run, answer):
    async def main():
        async with serving(answer) as (server, client):
            call = asyncio.create_task(get(client))
            while server.written != len(answer) or not server.heads:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            call.cancel()
            return await asyncio.wait_for(server.was_left.wait(), 60)

    assert run(main())


def test_a_header_cannot_add_another(run):
    async def main():
        async with serving(HELLO) as (server, client):
            with pytest.raises(UpstreamError, match="line break"):
                await get(client, [(b"x", b"1\ny: 2")])
            return server.heads

    assert run(main()) == []


def server_tls(tmp_path, monkeypatch, name="127.0.0.1", is_trusted=True):
    authority = trustme.CA()
    (authority if is_trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr(connections, "_tls_context", connections._tls_context.__wrapped__)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(tls)
    return tls


def test_a_slow_reader_gets_all_of_what_a_tls_server_sent_before_closing(
    run, tmp_path, monkeypatch
):
    tls, size = server_tls(tmp_path, monkeypatch), 300_000
    monkeypatch.setattr(connections, "_UNREAD_BYTES", 1000)

    def answer(listener):
        with tls.wrap_socket(listener.accept()[0], server_side=True) as peer:
            peer.recv(1000)
            peer.sendall(OK + b"\r\n" + bytes(size))

    async def main(listener):
        client = Connections(f"https://127.0.0.1:{listener.getsockname()[1]}")
        served = asyncio.create_task(asyncio.to_thread(answer, listener))
        with await client.request("GET", b"/", [], b"") as response:
            await served
            await asyncio.sleep(0.05)
            return len(await response.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run(main(listener)) == size


@pytest.mark.parametrize(
    ("name", "is_trusted", "works"),
    [("127.0.0.1", True, True), ("127.0.0.1", False, False), ("other.test", True, False)],
)
def test_tls_is_verified(run, tmp_path, monkeypatch, name, is_trusted, works):
    tls = server_tls(tmp_path, monkeypatch, name, is_trusted)

    async def main():
        async with serving(HELLO, tls=tls) as (_, client):
            return await get(client)

    if works:
        assert run(main()) == (200, b"hello")
    else:
        with pytest.raises(UpstreamError, match="certificate verify failed"):
            run(main())


@asynccontextmanager
async def tunnelling(status=200):
    """An HTTP proxy. It gives its address, and the heads that it has got."""
    heads = []

    async def copy(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        port = int(heads[-1].split()[1].rpartition(b":")[2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 %d Well\r\n\r\n" % status)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", heads


@pytest.mark.parametrize(
    ("is_secure", "no_proxy", "tunnels"), [(True, "", 1), (True, "a, 127.0.0.1", 0), (False, "", 0)]
)
def test_https_proxy_is_for_tls_and_not_for_the_hosts_in_no_proxy(
    run, tmp_path, monkeypatch, is_secure, no_proxy, tunnels
):
    tls = server_tls(tmp_path, monkeypatch) if is_secure else None

    async def main():
        async with tunnelling() as (address, heads):
            monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{address}")
            monkeypatch.setenv("NO_PROXY", no_proxy)
            async with serving(HELLO, tls=tls) as (server, client):
                assert await get(client, [(b"key", b"secret")]) == (200, b"hello")
                assert b"proxy-" not in server.heads[0]
                return heads

    heads = run(main())

    assert len(heads) == tunnels
    for head in heads:
        assert head.startswith(b"CONNECT 127.0.0.1:")
        assert head.endswith(b"\r\nproxy-authorization: Basic bWU6cEBzcw==\r\n\r\n")


@pytest.mark.parametrize(("scheme", "cause"), [("http", "HTTP 407"), ("socks5", "http:// address")])
def test_a_proxy_that_cannot_be_used_is_named(run, tmp_path, monkeypatch, scheme, cause):
    async def main():
        async with tunnelling(407) as (address, _):
            monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{address}")
            async with serving(HELLO, tls=server_tls(tmp_path, monkeypatch)) as (_, client):
                await get(client)

    with pytest.raises(NotSentError, match=f"through HTTPS_PROXY: .*{cause}"):
        run(main())
