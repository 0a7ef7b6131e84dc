"""Optimizers race to a fixed score on eleven workloads: `python -m benchmarks.race`."""
