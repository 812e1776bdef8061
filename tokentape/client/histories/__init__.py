"""Editable views of a conversation, each in its own protocol's shape."""
