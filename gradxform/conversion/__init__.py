"""Continuing a run from the state of another optimizer library, width, layout or release."""

from gradxform.conversion.filling import convert

__all__ = ["convert"]
