"""What XLA's CUDA compiler makes of a step for H100s. It needs no GPU, and times nothing."""
