"""Speed, memory and accuracy measurements. Run them with `python -m benchmarks`."""
