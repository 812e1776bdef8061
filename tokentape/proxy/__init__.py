"""The relay between agents and engines."""
