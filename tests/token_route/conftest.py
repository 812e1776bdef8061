import pytest

from tests.support.token_engine import TokenEngine


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    with TokenEngine(request.param) as server:
        yield server


@pytest.fixture
def start_route(engine, start_tape, patient_preserving):
    return lambda **settings: start_tape(upstream=engine.url, token_route=True, **settings)


@pytest.fixture
def tape(start_route):
    return start_route()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
