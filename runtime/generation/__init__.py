"""The one generation loop, under `generate`, `Chat`, the commands, the harness and the server."""
