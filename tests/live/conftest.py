import pytest

from tests.support.lab import engine_url


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture
def tape(engine, start_tape):
    return start_tape(upstream=engine_url(engine))
