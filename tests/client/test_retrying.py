import pytest

import tokentape
from tokentape.api import admin, trajectories
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.client.rest import operations


@pytest.fixture
def refuse(monkeypatch):
    """Has a function of the server find the database locked a few times. Gives its calls."""
    monkeypatch.setattr(operations, "_FIRST_PAUSE", 0.002)

    def refuse(owner, name, times):
        calls, real = [], getattr(owner, name)

        def locked(*arguments):
            calls.append(name)
            if len(calls) <= times:
                raise StoreUnavailableError("database is locked")
            return real(*arguments)

        monkeypatch.setattr(owner, name, locked)
        return calls

    return refuse


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_reward_and_a_pause_get_through_after_some_503s(client, refuse):
    rewards, pauses = refuse(trajectories, "set_labels", 3), refuse(admin, "set_controls", 2)

    reward = client.update("a", reward=1).reward
    client.pause()

    assert (reward, client.control()["paused"], len(rewards), len(pauses)) == (1, True, 4, 3)


def test_a_restart_is_not_repeated(client, refuse):
    calls = refuse(admin, "restart", 1)

    with pytest.raises(tokentape.ApiError, match="locked"):
        client.restart("a")

    assert len(calls) == 1


def test_retrying_ends_with_the_servers_reason(client, refuse, monkeypatch):
    monkeypatch.setattr(operations, "_RETRY_SECONDS", 0.2)
    calls = refuse(trajectories, "set_labels", 99)

    with pytest.raises(tokentape.ApiError, match="locked") as raised:
        client.update("a", reward=1)

    assert raised.value.status == 503
    assert len(calls) < 9
