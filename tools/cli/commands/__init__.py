"""One module a subcommand; each has a function `command`."""
