"""Every way to make a call that in-process capture must see.

A caller posts bytes and returns the status and the decoded body. `until` makes it stop reading,
without closing anything, once it has seen those bytes.
"""

import asyncio
import functools
import ssl

import aiohttp
import httpx
import httpx2
import requests

HEADERS = {"content-type": "application/json"}
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # A default one takes 20 ms to load.


def _read(chunks, until):
    seen = b""
    for chunk in chunks:
        seen += chunk
        if until and until in seen:
            break
    return seen


async def _read_async(chunks, until):
    seen = b""
    async for chunk in chunks:
        seen += chunk
        if until and until in seen:
            break
    return seen


def _httpx(library, url, body, stream, until=None):
    with library.Client(verify=_TLS) as client:
        request = client.build_request("POST", url, content=body, headers=HEADERS)
        response = client.send(request, stream=stream)
        return response.status_code, _read(response.iter_bytes(), until)


async def httpx_async(library, url, body, stream, until=None):
    async with library.AsyncClient(verify=_TLS) as client:
        request = client.build_request("POST", url, content=body, headers=HEADERS)
        response = await client.send(request, stream=stream)
        return response.status_code, await _read_async(response.aiter_bytes(), until)


async def aiohttp_async(url, body, stream, until=None):
    async with aiohttp.ClientSession() as session:
        response = await session.post(url, data=body, headers=HEADERS)
        read = _read_async(response.content.iter_any(), until) if stream else response.read()
        return response.status, await read


def _requests(url, body, stream, until=None):
    response = requests.post(url, data=body, headers=HEADERS, stream=stream)
    return response.status_code, _read(response.iter_content(64), until)


def _blocking(caller):
    return lambda *arguments, **options: asyncio.run(caller(*arguments, **options))


CALLERS = {
    "httpx": functools.partial(_httpx, httpx),
    "httpx-async": _blocking(functools.partial(httpx_async, httpx)),
    "httpx2": functools.partial(_httpx, httpx2),
    "httpx2-async": _blocking(functools.partial(httpx_async, httpx2)),
    "aiohttp": _blocking(aiohttp_async),
    "requests": _requests,
}
