"""Builders that start from a model. They sit apart, so that editing one rebuilds no other."""
