"""Tokentape records the exact token ids of LLM agent calls and turns them into training records."""

import lazy_loader as _lazy_loader

# The public names are in `__init__.pyi`. Each is loaded on first use, so that an agent that only
# captures never pays for the server.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
