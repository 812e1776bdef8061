"""Keeping a conversation on its sampled tokens: `--preserve-history`, less the I/O."""
