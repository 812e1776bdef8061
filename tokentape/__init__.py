"""Tokentape records the exact token ids of LLM agent calls and turns them into training records."""

import re
from importlib import import_module
from pkgutil import get_data
from typing import Any

# The stub lists the public names. Each is loaded on first use, so that an agent that only captures
# never pays for the server.
_STUB = (get_data(__name__, "__init__.pyi") or b"").decode()
_MODULES = {name: module for module, name in re.findall(r"from (\S+) import \(?\s*(\w+)", _STUB)}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tokentape' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
