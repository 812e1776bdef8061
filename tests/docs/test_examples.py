"""Runs the Python examples of the README and of each page in docs/. `examples.py` has the marks.

A page gets an empty working folder and a new server, whose data folder is the default one. In its
code, port 8400 stands for that server, 8000 for the engine, `policy` for the served model and
`Qwen/Qwen3-0.6B` for its tokenizer. The guides are left to `test_guides.py`.
"""

import ast
import asyncio
import os
import re
import sys
from types import ModuleType
from unittest import mock

import httpx
import pytest

from tests.docs.examples import examples_in
from tests.docs.guides import FOLDER as GUIDES
from tests.support import ROOT, toy_tokenizer
from tests.support.lab import engine_url
from tests.support.upstream import Upstream

PAGES = [ROOT / "README.md", *sorted({*(ROOT / "docs").rglob("*.md")} - {*GUIDES.iterdir()})]


def pages_with(wanted):
    pages = [page for page in PAGES if any(map(wanted, examples_in(page.read_text())))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def compiled(code, page):
    return compile(code, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@pytest.fixture
def run_page(start_tape, tmp_path, monkeypatch):
    def run(page, engine, *, is_lab):
        monkeypatch.chdir(tmp_path)
        tape = start_tape(upstream=engine, data_dir=tmp_path / "tokentape-data")
        (card,) = httpx.get(f"{engine}/v1/models", trust_env=False).json()["data"]
        stand_ins = {
            r"http://[\w.-]+:8400": tape.url,
            r"http://[\w.-]+:8000": engine,
            '"policy"': repr(card["id"]),
            '"Qwen/Qwen3-0.6B"': repr(card["root"]),
        }
        program = ModuleType("example")
        monkeypatch.setitem(sys.modules, program.__name__, program)
        with mock.patch.dict(os.environ), asyncio.Runner() as runner:
            for example in examples_in(page.read_text()):
                if example.covered_by or (example.needs_lab and not is_lab):
                    continue
                code = example.code
                for written, real in stand_ins.items():
                    code = re.sub(written, real, code)
                if awaited := eval(compiled(code, page), vars(program)):
                    runner.run(awaited)

    return run


@pages_with(lambda example: not (example.needs_lab or example.covered_by))
def test_the_examples_run(page, run_page, tmp_path):
    folder = toy_tokenizer.save(tmp_path / "tokenizer")
    with Upstream(answer=toy_tokenizer.answer, base_model=str(folder)) as engine:
        run_page(page, engine.url, is_lab=False)


@pytest.mark.live
@pages_with(lambda example: not example.covered_by)
def test_the_examples_run_on_a_real_engine(page, run_page):
    run_page(page, engine_url("vllm"), is_lab=True)


@pages_with(lambda example: example.needs_lab or example.covered_by)
def test_an_example_that_runs_elsewhere_compiles_and_names_a_real_test(page):
    for example in examples_in(page.read_text()):
        compiled(example.code, page)
        assert example.covered_by is None or (ROOT / example.covered_by).is_file()


def test_every_block_and_mark_is_read():
    page = (
        "<!-- test: setup\na\n-->\n```sh\nno\n```\n- In a list:\n  ```py\n  b\n  ```\n"
        "<!-- test: lab -->\n\n```python\nc\n```\n"
        "<!-- test: covered by tests/d.py -->\n```python\nd\n```\n"
    )

    found = [(e.code.lstrip("\n"), e.needs_lab, e.covered_by) for e in examples_in(page)]

    assert found == [
        ("a\n", False, None),
        ("b\n", False, None),
        ("c\n", True, None),
        ("d\n", False, "tests/d.py"),
    ]
    for wrong in (page.replace("lab", "skip"), page.replace("lab -->", "lab -->\nText.")):
        with pytest.raises(ValueError, match="unknown, or stands before no block"):
            examples_in(wrong)
