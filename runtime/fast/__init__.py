"""The fast engine: the C library, called through cffi."""
