"""From a Chat request to prompt text in which each character knows its source.

Nothing here imports transformers.
"""
