"""Choosing an upstream, and talking to it."""
