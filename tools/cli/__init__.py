"""The `hdcc` command."""
