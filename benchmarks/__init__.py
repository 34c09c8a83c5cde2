"""Speed, cost and scale, measured beside other task queues: `python -m benchmarks --help`."""
