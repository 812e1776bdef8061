"""Keeps each trajectory's stored records up to date."""
