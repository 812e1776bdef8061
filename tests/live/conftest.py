import pytest

from tests.support.lab import engine_url, lab


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture
def tape(engine, start_tape):
    return start_tape(upstream=engine_url(engine))


@pytest.fixture(scope="module")
def special():
    """Starts an engine with other flags, and stops it once the next one is wanted."""
    running = []

    def start(*arguments):
        if arguments not in running:
            lab.__wrapped__("down", "--port", "18105")
            running[:] = [arguments]
        return lab.__wrapped__("up", "--port", "18105", *arguments)

    yield start
    lab.__wrapped__("down", "--port", "18105")
