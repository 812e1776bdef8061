"""The clients of the REST API."""
