"""Benchmarks. Each runs as `python -m hdcc.tools.benchmarks.NAME`."""
