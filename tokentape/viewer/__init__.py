"""Showing what was captured: the pages under /ui/, and what the terminal shares with them."""
