import ast
import shutil
import subprocess
import sys
from importlib.resources import files

import tokentape
from tests.support import ROOT

HEAVY = {
    "transformers",
    "tokenizers",
    "pyarrow",
    "fastapi",
    "uvicorn",
    "sqlalchemy",
    "tokentape.app",
}


def loaded_by(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_nothing_until_a_name_is_used():
    assert not loaded_by("import tokentape") & {*HEAVY, "numpy", "httpx"}


def test_the_client_and_capture_load_neither_the_server_nor_transformers():
    assert not loaded_by("from tokentape import Client, capture, get_tokenizer") & HEAVY


def test_a_public_name_is_added_on_purpose_and_never_removed():
    assert set(tokentape.__all__) == {
        *("create_app", "capture", "no_capture", "get_tokenizer", "first_occurrence_masks"),
        *("Client", "AsyncClient", "Rollout", "AsyncRollout", "TrajectoryInfo", "GroupInfo"),
        *("Trajectory", "TrajectoryGroup", "Exchange", "Generation", "Record", "TokenFlag"),
        *("History", "ChatHistory", "MessagesHistory", "ResponsesHistory", "Source"),
        *("TokenCompletionsHistory", "StringCompletionsHistory", "PromptSpan"),
        *("TokentapeError", "UnreachableError", "ApiError", "NotFoundError"),
        *("HistoryError", "AttributionError", "TooFewGroupsError", "Batch"),
    }


def test_type_checkers_see_the_names_that_exist():
    tree = ast.parse((files("tokentape") / "__init__.pyi").read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    typed = {name.asname: f"tokentape.{node.module}" for node in imports for name in node.names}

    assert sorted(typed) == tokentape.__all__
    assert all(getattr(tokentape, name) is vars(sys.modules[typed[name]])[name] for name in typed)
    assert (files("tokentape") / "py.typed").is_file()


def test_the_client_imports_from_a_zip_file(tmp_path):
    archive = shutil.make_archive(tmp_path / "zipped", "zip", ROOT, "tokentape")
    script = f"import sys; sys.path.insert(0, {archive!r}); import tokentape as t; t.Client"

    printed = subprocess.check_output([sys.executable, "-c", f"{script}; print(t.__file__)"])

    assert printed.decode().startswith(archive)
