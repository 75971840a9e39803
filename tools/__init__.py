"""The `hdcc` command and the benchmarks."""
