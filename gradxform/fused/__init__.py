"""A training step that updates each layer inside the backward pass.

The loss's gradient (`gradient.py`) and the optimizer's update (`deferred.py`) are traced apart.
`schedule.py` decides what runs in which backward pass, and `passes.py` runs them.
"""

from gradxform.fused.step import fused_step

__all__ = ["fused_step"]
