import pytest

from tests.support.lab import WEATHER, engine_url
from tests.support.sdk_agents import MODEL
from tests.support.servers import run
from tests.support.tampering import with_one_id_changed
from tests.support.toy import user

pytestmark = pytest.mark.live


@pytest.fixture
def collected(tape):
    for script in ("tool", "emoji", "free"):
        fields = {"model": MODEL, "tools": [WEATHER], "max_tokens": 40, "temperature": 1}
        tape.chat([user(f"Hi SAY[{script}]")], **fields).raise_for_status()
    return tape


def verify(url, folder):
    result = run("verify", "--upstream", url, "--data-dir", folder)
    print(result.stdout, result.stderr)
    return result.returncode


def test_stored_records_agree_and_a_changed_id_does_not(engine, collected, tmp_path):
    assert verify(engine_url(engine), tmp_path / "data") == 0
    for field in ("prompt_token_ids", "token_ids"):
        (folder := tmp_path / field).mkdir()
        assert verify(engine_url(engine), with_one_id_changed(collected, folder, field, -5)) == 1


def test_other_weights_do_not_agree(engine, collected, special, tmp_path):
    other = special(engine, "--model", "tiny-qwen3-moe", "--", "--served-model-name", MODEL)

    assert verify(other, tmp_path / "data") == 1
