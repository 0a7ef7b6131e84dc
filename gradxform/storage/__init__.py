"""How slots are stored: their formats, their placement on devices, and rounding."""
