"""One HTML page that opens offline, from the report of `compress`, `eval`, `scan` or `diagnose`."""

from .page import PAGE, render, write_report

__all__ = ["PAGE", "render", "write_report"]
