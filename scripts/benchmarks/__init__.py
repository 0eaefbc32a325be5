"""The benchmarks behind `scripts/bench`. They use only the names that the manual shows."""
