"""Speed and memory, as ratios to peers interleaved in one run. See docs/benchmarks.md."""
