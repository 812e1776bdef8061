"""The Python library. Its public names are those of `tokentape` itself."""
