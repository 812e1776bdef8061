"""/openapi.json against the server that publishes it."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support.toy import user
from tokentape.api import schemas


@pytest.fixture
def filled(tape_on_each_db):
    for _ in range(2):
        tape_on_each_db.chat([user("Go")], "/r/a/g/a/t/a")
    tape_on_each_db.label("a", reward=1, metrics={"steps": 2}, metadata={"task": "x"})
    return tape_on_each_db


def test_each_response_has_exactly_the_published_fields(filled):
    ids = {"exchanges": filled.exchanges("a")[0]["id"]}
    checked = set()

    for path, methods in filled.get("/openapi.json").json()["paths"].items():
        kind = path.removeprefix("/api/v1/").split("/")[0]
        if kind in ("trajectories", "exchanges", "records", "groups", "stats") and "get" in methods:
            published = methods["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            shape = getattr(schemas, published["$ref"].rpartition("/")[2])
            body = filled.get(path.format(id=ids.get(kind, "a"))).content
            shape.model_validate_json(body, strict=True, extra="forbid")
            checked.add(path)

    assert len(checked) >= 10


@pytest.mark.parametrize("examples", [6, pytest.param(300, marks=pytest.mark.long)])
def test_schemathesis_finds_no_500_and_no_answer_outside_the_schema(
    filled, examples, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    api = schemathesis.openapi.from_dict(filled.get("/openapi.json").json())
    # Random admin calls would pause the server, and point it at random addresses.
    reads = api.include(path_regex=r"^/api/v1/(trajectories|exchanges|records|groups|stats)")
    operations = [result.ok() for result in reads.get_all_operations()]

    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        valid, invalid = (
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        )

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @given(valid | invalid, st.booleans())
        def call(case, is_known):
            if is_known and case.path_parameters:
                case.path_parameters["id"] = "a"
            checks = [not_a_server_error, response_schema_conformance]
            case.call_and_validate(base_url=filled.url, checks=checks)

        call()

    assert len(operations) >= 12
