"""/openapi.json against the server that publishes it."""

import inspect

import pydantic
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support.toy import user
from tokentape.api import feeds, schemas

schemathesis.serializer.alias("application/jsonl", "text/plain")
ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture
def filled(upstream, start_tape, db_url):
    tape = start_tape(upstream=upstream.url, db=db_url, admin_key="admin")
    for _ in range(2):
        tape.chat([user("Go")], "/r/a/g/a/t/a")
    tape.headers.update(ADMIN)
    tape.label("a", reward=1, metrics={"steps": 2}, metadata={"task": "x"})
    return tape


def test_each_response_has_exactly_the_published_fields(filled):
    ids = {"exchanges": filled.exchanges("a")[0]["id"]}
    checked = set()
    # At the lower bounds, pydantic can only check that no field is missing or of another type.
    can_forbid = "extra" in inspect.signature(pydantic.BaseModel.model_validate_json).parameters
    forbidding = {"extra": "forbid"} if can_forbid else {}

    for path, methods in filled.get("/openapi.json").json()["paths"].items():
        kind = path.removeprefix("/api/v1/").split("/")[0]
        if kind in ("trajectories", "exchanges", "records", "groups", "stats") and "get" in methods:
            published = methods["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            shape = (vars(feeds) | vars(schemas))[published["$ref"].rpartition("/")[2]]
            body = filled.get(path.format(id=ids.get(kind, "a"))).content
            shape.model_validate_json(body, strict=True, **forbidding)
            checked.add(path)

    assert len(checked) >= 10


@pytest.mark.parametrize("examples", [4, pytest.param(50, marks=pytest.mark.long)])
def test_schemathesis_finds_no_500_and_no_answer_outside_the_schema(
    filled, upstream, examples, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    api = schemathesis.openapi.from_dict(filled.get("/openapi.json").json())
    operations = [result.ok() for result in api.get_all_operations()]

    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        cases = [operation.as_strategy(generation_mode=m) for m in schemathesis.GenerationMode]

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @given(st.one_of(cases), st.booleans())
        def call(case, is_known):
            if is_known and case.path_parameters:
                case.path_parameters["id"] = "a"
            if "/upstreams" in case.path and case.method == "POST":
                # The server contacts the address that it is given, so none may be made up.
                others = case.body if isinstance(case.body, dict) else {}
                case.body, case.media_type = others | {"url": upstream.url}, "application/json"
            if case.path.endswith("/pause") and isinstance(case.body, dict):
                case.body.pop("timeout", None)  # Running out of it is a 503 by design.
            if "/batches/" in case.path and isinstance(case.body, dict):
                case.body.pop("wait", None)  # It would wait that long for groups, by design.
            checks = [not_a_server_error, response_schema_conformance]
            case.call_and_validate(base_url=filled.url, headers=ADMIN, timeout=120, checks=checks)

        call()

    assert len(operations) >= 25
    assert [found["url"] for found in filled.api("/upstreams")["data"]] == [upstream.url]
