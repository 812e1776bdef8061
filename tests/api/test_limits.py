import json

from tests.support.toy import user
from tokentape.api import parameters

PATH = "/api/v1/trajectories/a"


def nested(depth):
    return '{"metadata":' + '{"a":' * depth + "1" + "}" * (depth + 1)


def test_labels_beyond_a_limit_are_refused_and_change_nothing(tape):
    for body, status, cause in [
        (nested(33), 400, "32 deep"),
        (nested(100_000), 400, "nested"),
        (json.dumps({"metadata": {"a": "x" * (1 << 20)}}), 400, "1 MiB"),
        (json.dumps({"metrics": dict.fromkeys(map(str, range(1001)), 1)}), 400, "1,000 keys"),
        (" " * (9 << 20), 413, "8 MiB"),
        ('{"metrics": {"loss": NaN}}', 400, "finite"),
        ('{"metadata": {"a": [1e999]}}', 400, "finite"),
        ('{"metrics": {"loss": "low"}}', 400, "metrics.loss: a metric is a number"),
        ('{"reward": 1' + "0" * 400 + "}", 400, "reward"),
        ('{"\\ud83d": 1}', 400, ""),
        ("[]", 400, "object"),
        (b"\xff", 400, "JSON"),
    ]:
        response = tape.patch(PATH, content=body)

        assert response.status_code == status, body[:50]
        assert cause in response.json()["error"]["message"]
    assert tape.trajectories() == []


def test_the_limit_holds_for_what_several_patches_add_up_to(tape):
    half = "x" * 600_000
    tape.label("a", metadata={"first": half})

    assert tape.patch(PATH, json={"metadata": {"second": half}}).status_code == 400
    assert list(tape.label("a", metadata={"first": None, "second": half})["metadata"]) == ["second"]


def test_odd_labels_within_the_limits_come_back_as_they_were_sent(tape_on_each_db):
    metadata = json.loads(nested(32))["metadata"] | {"half \ud83d": "\x00\ud83d", "big": 1 << 70}
    as_curl_sends = {"content-type": "application/x-www-form-urlencoded"}

    tape_on_each_db.patch(PATH, content=json.dumps({"metadata": metadata}), headers=as_curl_sends)

    assert tape_on_each_db.api("/trajectories/a")["metadata"] == metadata


def test_a_query_with_too_many_filters_is_refused(tape):
    filters = {f"metadata.{number}": "" for number in range(1100)}

    assert tape.get("/api/v1/trajectories", params=filters).status_code == 400


def test_a_page_ends_early_rather_than_grow_too_large(tape, monkeypatch):
    monkeypatch.setattr(parameters, "MAX_PAGE_BYTES", 1)
    for text in "xy":
        tape.chat([user(text)], "/t/a")

    first = tape.api("/trajectories/a/exchanges")
    second = tape.api("/trajectories/a/exchanges", cursor=first["next_cursor"])

    assert [
        ([e["request"]["messages"] for e in page["data"]], page["has_more"])
        for page in (first, second)
    ] == [([[user("x")]], True), ([[user("y")]], False)]


def test_an_admin_body_is_json_under_any_content_type_and_bounded(tape):
    as_curl_sends_it = {"content-type": "application/x-www-form-urlencoded"}
    bodies = ['{"seed": 1}', "[" * 100_000, " " * (2 << 20)]

    fine, deep, large = (
        tape.put("/api/v1/pins", content=body, headers=as_curl_sends_it) for body in bodies
    )

    assert fine.json()["pins"] == {"seed": 1}
    assert [(r.status_code, r.json()["error"]["type"]) for r in (deep, large)] == [
        (400, "invalid_request"),
        (413, "body_too_large"),
    ]
