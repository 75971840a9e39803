"""One HTML page that opens offline, from the report of `compress`, `eval`, `scan` or `diagnose`."""

from .page import render, write_report

__all__ = ["render", "write_report"]
