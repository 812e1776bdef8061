"""The package as a trainer gets it: by `pip install .` into the trainer's own environment."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.lab import lab

pytestmark = pytest.mark.live

SCRIPT = Path(__file__).parent / "trainers" / "collect_in_verl.py"


def output(python, *arguments):
    """With -I, the clone is out of reach."""
    return subprocess.check_output([python, "-I", *arguments], text=True)


def packages(python):
    return set(output(python, "-m", "pip", "list", "--format=freeze").split())


@pytest.fixture(scope="module")
def beside_verl(tmp_path_factory):
    """An environment that has all of the lab's packages, and keeps what pip changes to itself."""
    folder, theirs = tmp_path_factory.mktemp("verl"), lab("trainers")
    output(theirs, "-m", "venv", folder)
    (shared,) = Path(theirs).parent.parent.glob("lib/*/site-packages")
    (own,) = folder.glob("lib/*/site-packages")
    (own / "lab.pth").write_text(str(shared))
    python = folder / "bin" / "python"
    before = packages(python)
    output(python, "-m", "pip", "install", "--quiet", ROOT)
    assert before < packages(python), "pip replaced a package of verl's environment"
    return python


def test_the_client_collects_a_rollout_from_inside_verls_environment(beside_verl, tape):
    question = lab("say", json.dumps(["<think>\nGreet.\n</think>\n\nHello."]))

    found = json.loads(output(beside_verl, SCRIPT, tape.url, question).splitlines()[-1])

    served = tape.records("in-verl")
    assert Path(found["package"]).is_relative_to(beside_verl.parent.parent)
    assert f"transformers=={found['transformers']}" in (ROOT / "lab/pins/trainers.txt").read_text()
    assert served and all(record["content_attribution_complete"] for record in served)
    for ours, theirs in zip(found["records"], served, strict=True):
        assert ours == theirs | {"metadata": {}, "metrics": {}}
    assert found["tokens"] == [record["token_ids"] for record in served]
    assert found["rewards"] == [1] * len(served)
