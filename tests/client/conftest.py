import asyncio
import inspect

import pytest

import tokentape


class Awaiting:
    """Lets one test drive an AsyncClient, and what it returns, as if it blocked."""

    def __init__(self, target, run):
        self._target, self._run = target, run

    def __getattr__(self, name):
        found = getattr(self._target, name)
        return (lambda *a, **k: self._settled(found(*a, **k))) if callable(found) else found

    def __iter__(self):
        async def read():
            return [item async for item in self._target]

        return iter(self._run(read()))

    def _settled(self, result):
        result = self._run(result) if inspect.iscoroutine(result) else result
        is_async = hasattr(result, "__aiter__") or isinstance(result, tokentape.AsyncRollout)
        return Awaiting(result, self._run) if is_async else result


@pytest.fixture
def kind():
    """Both clients run the same operations, so only some tests name both kinds."""
    return "sync"


@pytest.fixture
def connect(kind):
    clients = []

    def open_client(url, **options):
        if kind == "sync":
            clients.append(tokentape.Client(url, **options))
        else:
            clients.append(Awaiting(tokentape.AsyncClient(url, **options), runner.run))
        return clients[-1]

    with asyncio.Runner() as runner:
        yield open_client
        for client in clients:
            client.close()


@pytest.fixture
def client(connect, tape):
    return connect(tape.url)
