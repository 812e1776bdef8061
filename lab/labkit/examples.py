"""The chat templates among the examples of vLLM's source package."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from labkit.console import LabError
from labkit.home import built

SHA256 = "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"
REQUIREMENT = f"vllm==0.35.0 --hash=sha256:{SHA256}"


def vllm_templates() -> Path:
    """Return the folder that holds them."""
    return built("vllm-templates", [Path(__file__)], _fetch)


def _fetch(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "wanted.txt").write_text(REQUIREMENT)
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "vllm"]
        pip += ["--no-build-isolation", "--no-clean", "--requirement", "wanted.txt"]
        # pip unpacks the archive, and then fails on its metadata, which needs torch.
        environ = os.environ | {"TMPDIR": scratch}
        done = subprocess.run(pip, cwd=scratch, env=environ, capture_output=True, check=False)
        templates = list(Path(scratch).glob("pip-*/vllm*/examples/*.jinja"))
        if not templates:
            raise LabError(f"pip did not fetch vLLM's source package:\n{done.stderr.decode()}")
        for template in templates:
            shutil.copy(template, folder)
