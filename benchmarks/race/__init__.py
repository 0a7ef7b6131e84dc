"""Optimizers race to a fixed score on twelve workloads: `python -m benchmarks.race`."""
