"""Recording the model calls that this process makes, by hooks in its HTTP libraries."""
