import pytest

from tests.support.lab import engine_url


@pytest.fixture(params=["vllm", "sglang"])
def tape(request, start_tape):
    return start_tape(upstream=engine_url(request.param))
