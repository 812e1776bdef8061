"""The stored formats of exchanges and records."""
