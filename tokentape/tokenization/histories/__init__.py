"""A trajectory's conversation tree, and why its histories part."""
