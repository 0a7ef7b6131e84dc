"""Tracing a loss to a jaxpr, and interpreting it. `sparse` and `fused` build on this."""
