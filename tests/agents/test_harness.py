import sys
from pathlib import Path

import pytest

from tests.agents.harness import PORT, Sandbox

pytestmark = pytest.mark.agents

FETCH = 'python -c "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).status)" '


def test_a_sandbox_reaches_the_proxy_and_no_other_server(upstream, start_tape, tmp_path):
    sandbox = Sandbox(tmp_path, start_tape(upstream=upstream.url), Path(sys.executable).parent)

    assert sandbox.run(f"{FETCH} http://127.0.0.1:{PORT}/healthz") == "200\n"
    with pytest.raises(AssertionError, match="Connection refused"):
        sandbox.run(f"{FETCH} {upstream.url}/v1/models")


def test_a_sandbox_inherits_no_variables(upstream, start_tape, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    sandbox = Sandbox(tmp_path, start_tape(upstream=upstream.url), tmp_path)

    assert sandbox.run('ls -A ~; echo "[$OPENAI_API_KEY]"') == "[]\n"
