"""The lower bounds in pyproject.toml: that they are the tested ones, and fit beside others'."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import ROOT

PROJECT = ROOT / "pyproject.toml"

STACKS = {
    "verl": ["verl==0.9.1"],
    "verl-vllm": ["verl[vllm]==0.9.1"],
    "verl-sglang": ["verl[sglang]==0.9.1"],
    "slime-sglang": ["sglang==0.5.15.post1", "sglang-router==0.3.2"],
    "skyrl": ["skyrl[fsdp]==0.5.0"],
    "trl": ["trl[vllm]==1.20.0"],
    "trl-oldest": ["trl==1.20.0", "transformers==4.56.2"],
    "trl-oldest-vllm": ["trl[vllm]==1.20.0", "vllm==0.23.0"],
    "art": ["openpipe-art[backend]==0.5.23"],
    "vllm-0.24": ["vllm==0.24.0"],
    "vllm": ["vllm==0.35.0"],
    "sglang-0.5.12": ["sglang==0.5.12"],
    "sglang": ["sglang==1.0.1"],
}
# verl asks for this release and SGLang for 5.6.0, so the two do not resolve without an override.
OVERRIDES = {"verl-sglang": ["transformers==5.9.0"]}
# Compiled packages, mostly for GPUs, whose pinned build an index may lack or have only as source.
LEFT_OUT = [
    *("torch", "torchvision", "torchaudio", "flash-attn", "causal-conv1d", "tml-renderers"),
    *("sglang-kernel", "sgl-deep-ep", "sgl-deep-gemm", "sgl-deepseek-recipe", "sgl-fa3"),
    *("sgl-flash-mla", "flashinfer-cubin", "flashinfer-jit-cache", "nccl-extensions"),
    *(f"flashinfer-jit-cache-sm{gpu}" for gpu in ("80", "89", "90a", "100a", "103a", "120f")),
]
PLAIN_PYTHON_WITHOUT_A_WHEEL = ["antlr4-python3-runtime", "func-timeout"]


def versions(pins):
    return {name: Version(version) for name, version in (pin.split("==") for pin in pins)}


def test_the_lowest_pins_are_the_lower_bounds():
    project = tomllib.loads(PROJECT.read_text())["project"]
    extras = project["optional-dependencies"]
    required = map(Requirement, project["dependencies"] + extras["sensitive"] + extras["images"])
    bounds = {
        each.name: next(Version(part.version) for part in each.specifier if part.operator == ">=")
        for each in required
    }

    pinned = versions((ROOT / "constraints-lowest.txt").read_text().split())

    assert {name: pinned.get(name) for name in bounds} == bounds, "Run `make pins`."
    assert bounds.keys() <= versions((ROOT / "constraints.txt").read_text().split()).keys()


@pytest.mark.live
@pytest.mark.parametrize("stack", STACKS)
def test_it_resolves_beside_a_stack_and_moves_none_of_its_packages(stack, tmp_path):
    def listed(name, lines):
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
        return tmp_path / f"{name}.txt"

    def resolve(*sources):
        command = [
            *(sys.executable, "-m", "uv", "pip", "compile", "--no-header", "--no-annotate"),
            "--no-python-downloads",
            *("--python-version=3.12", "--python-platform=x86_64-manylinux_2_39"),
            *("--only-binary=:all:", *(f"--no-binary={n}" for n in PLAIN_PYTHON_WITHOUT_A_WHEEL)),
            *("--excludes", listed("excludes", LEFT_OUT)),
            *("--overrides", listed("overrides", OVERRIDES.get(stack, []))),
        ]
        done = subprocess.run([*command, *sources], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    wanted = listed("stack", STACKS[stack])
    alone = resolve(wanted)

    together = versions(resolve(wanted, PROJECT, "--constraints", listed("alone", alone)))

    assert versions(alone).items() < together.items()
    # An override would also replace our own bound.
    ours = map(Requirement, tomllib.loads(PROJECT.read_text())["project"]["dependencies"])
    assert [each for each in ours if together[each.name] not in each.specifier] == []
