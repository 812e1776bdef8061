"""Keeping credentials and personal data out of an export."""
