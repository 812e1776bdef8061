"""A record in each trainer's shape. Pure functions."""
