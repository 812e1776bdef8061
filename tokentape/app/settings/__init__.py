"""Settings. Each field is a command-line option, a `TOKENTAPE_` variable and a Python keyword."""
