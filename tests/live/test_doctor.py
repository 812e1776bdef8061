import pytest

from tests.support.lab import engine_url
from tests.support.servers import run

pytestmark = pytest.mark.live


def test_a_stock_engine_passes_every_check(engine):
    result = run("doctor", f"--upstream={engine_url(engine)}")

    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == ["ok"] * 10, (
        result.stdout
    )
    assert f"--logprobs-mode {'raw' if engine == 'vllm' else 'processed'}" in result.stdout
    assert result.returncode == 0


def test_a_template_that_is_not_the_engines_is_noticed(engine):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"

    result = run("doctor", f"--upstream={engine_url(engine)}", f"--chat-template={template}")

    assert "warning Template: Not proved: prompt_mismatch" in result.stdout
