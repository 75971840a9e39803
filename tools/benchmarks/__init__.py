"""The benchmarks behind docs/results. Run `python -m hdcc.tools.benchmarks --help`."""
