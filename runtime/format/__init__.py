"""The IR, and the files that hold it. Only the C library validates them."""
