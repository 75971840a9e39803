"""One module for each API: the shape of its requests, and of its answers."""
