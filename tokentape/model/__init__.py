"""Exchanges, trajectories and records as plain typed data."""
