"""Saying where each token of a record came from, when that can be proved."""
