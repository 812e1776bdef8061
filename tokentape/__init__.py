"""Tokentape records the exact token ids of LLM agent calls and turns them into training records."""

from tokentape.model.record import TokenFlag

__all__ = ["TokenFlag"]
