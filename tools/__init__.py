"""Commands, reports and benchmarks."""
