"""What differs between inference engines: asking for evidence, reading it and removing it."""
