"""Folders for other toolchains: C sources, and traces for hardware."""
