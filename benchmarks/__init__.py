"""Benchmarks of kinoray against conventional baselines. docs/speed.md has the method and the results."""
