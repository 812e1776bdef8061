"""Who may call, what a call says of itself, and its request as Chat."""
