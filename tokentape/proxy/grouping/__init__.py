"""Giving each call a trajectory."""
