"""Who may call, what a call says of itself, and the response that it continues."""
