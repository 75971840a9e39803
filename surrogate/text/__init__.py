"""Text: reading it from files, and cutting it into passages."""
