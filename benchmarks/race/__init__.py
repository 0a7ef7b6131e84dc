"""Five optimizers race to a fixed score on five workloads: `python -m benchmarks.race`."""
