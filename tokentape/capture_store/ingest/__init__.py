"""The way into SQL: from the relay through the journal, and from files."""
