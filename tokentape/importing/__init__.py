"""Reading the conversations that users bring in files."""
