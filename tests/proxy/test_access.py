import json
import stat

import pytest

from tests.support.servers import run
from tests.support.toy import user
from tokentape.model import clock, keys

HELLO = [user("Hello")]
KEYS = {"api_key": "agent-key", "admin_key": "admin-key", "upstream_key": "engine-secret"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def keyed(upstream, start_tape):
    return start_tape(upstream=upstream.url, **KEYS)


def issue(tape, name, **body):
    path = f"/api/v1/trajectories/{name}/keys"
    return tape.post(path, json=body, headers=bearer("admin-key")).json()["key"]


def test_the_api_key_opens_the_model_routes_and_nothing_else(keyed, upstream):
    sent = [
        {},
        bearer("wrong"),
        bearer("admin-key"),
        bearer("agent-key"),
        {"x-api-key": "agent-key"},
    ]
    guarded = ["/api/v1/trajectories", "/metrics", "/ui/", "/openapi.json", "/api/v1/control"]

    assert [keyed.chat(HELLO, headers=h).status_code for h in sent] == [401, 401, 401, 200, 200]
    assert keyed.get("/v1/models").status_code == 401
    assert {keyed.get(path, headers=bearer("agent-key")).status_code for path in guarded} == {401}
    assert {keyed.get(path).status_code for path in ("/healthz", "/readyz")} == {200}
    for seen in upstream.seen:
        assert seen.headers["authorization"] == "Bearer engine-secret"
        assert "agent-key" not in str(seen.headers)


def test_the_admin_key_works_as_a_bearer_key_and_as_a_browsers_password(keyed):
    assert keyed.get("/api/v1/stats", headers=bearer("admin-key")).status_code == 200
    assert keyed.get("/api/v1/stats", auth=("anyone", "admin-key")).status_code == 200
    assert keyed.get("/api/v1/stats").headers["www-authenticate"].startswith("Basic")


def test_a_refusal_has_the_protocols_own_shape(keyed):
    assert keyed.post("/v1/messages", json={}).json()["error"]["type"] == "authentication_error"
    assert keyed.chat(HELLO).json()["error"]["code"] == "invalid_api_key"


def test_a_signed_key_writes_to_its_trajectory_and_no_other(keyed):
    key = bearer(issue(keyed, "mine", group="g"))
    elsewhere = [("/t/other", {}), ("/g/easy", {}), ("", {"x-trajectory-id": "other"})]

    refused = {keyed.chat(HELLO, base, key | headers).status_code for base, headers in elsewhere}
    keyed.chat(HELLO, headers=key | {"x-claude-code-session-id": "other"})
    keyed.chat(HELLO, "/t/mine", key)
    reward = keyed.patch("/api/v1/trajectories/mine", json={"reward": 1}, headers=key)

    assert (refused, reward.status_code) == ({403}, 401)
    keyed.headers.update(bearer("admin-key"))
    assert [(t["id"], t["group"], t["exchange_count"]) for t in keyed.trajectories()] == [
        ("mine", "g", 2)
    ]


def test_a_key_that_is_expired_altered_or_foreign_is_refused(keyed):
    later = clock.now() + 10**9
    mine, other = issue(keyed, "mine"), issue(keyed, "other")
    bad = {
        "expired": keys.sign(keys.Grant("mine", None, None, clock.now()), "admin-key"),
        "not issued": keys.sign(keys.Grant("mine", None, None, later), "another-admin-key"),
        "this server": f"{other.rpartition('.')[0]}.{mine.rpartition('.')[2]}",
    }

    for cause, key in bad.items():
        response = keyed.chat(HELLO, headers=bearer(key))
        assert response.status_code == 401
        assert cause in response.json()["error"]["message"]


def test_the_upstream_key_never_reaches_an_agent(keyed, upstream):
    upstream.answer = lambda seen, reply: reply.send({"error": seen.headers["authorization"]}, 401)

    for path in ("/v1/chat/completions", "/v1/embeddings"):
        response = keyed.post(path, json={"model": "policy"}, headers=bearer("agent-key"))
        assert response.json() == {"error": "Bearer [redacted]"}


def test_an_anthropic_key_reaches_an_engine_as_a_bearer_key(tape, upstream):
    tape.chat(HELLO, headers={"x-api-key": "theirs"})

    assert upstream.seen[0].headers["authorization"] == "Bearer theirs"


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
        {"host": "rebound.example:8400", "origin": "http://rebound.example:8400"},
    ],
)
def test_another_sites_page_cannot_use_a_keyless_server(tape, upstream, headers):
    responses = [
        tape.chat(HELLO, headers=headers),
        tape.get("/api/v1/trajectories", headers=headers),
        tape.post("/api/v1/pause", headers=headers),
    ]

    assert {response.status_code for response in responses} == {403}
    assert upstream.seen == []
    assert tape.get("/api/v1/stats", headers={"origin": tape.url}).status_code == 200


@pytest.mark.parametrize("options", [[], ["--api-key=a"], ["--admin-key=b"]])
def test_listening_beyond_loopback_needs_both_keys(upstream, tmp_path, options):
    result = run("serve", f"--upstream={upstream.url}", "--host=0.0.0.0", *options, cwd=tmp_path)

    assert (result.returncode, "--insecure" in result.stderr) == (2, True)


def test_data_files_are_private_to_their_owner(tape, tmp_path):
    tape.chat(HELLO)
    paths = [tmp_path / "data", *(tmp_path / "data").rglob("*")]

    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in paths if path.exists()}

    assert {
        name: mode for name, mode in modes.items() if mode & 0o077 and ".lock" not in name
    } == {}


@pytest.mark.parametrize("depth", [200, 100_000])
def test_deep_json_is_refused_in_the_protocols_shape(tape, depth):
    response = tape.post("/v1/messages", content=b'{"a":%b1%b}' % (b"[" * depth, b"]" * depth))

    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert "nested" in response.json()["error"]["message"]


def test_a_body_over_the_limit_is_refused(tape, monkeypatch):
    monkeypatch.setattr("tokentape.proxy.admission.limits.MAX_BODY_BYTES", 100)
    body = json.dumps({"messages": [user("x" * 200)]}).encode()

    for content in (body, iter([body])):
        assert tape.post("/v1/chat/completions", content=content).status_code == 413
