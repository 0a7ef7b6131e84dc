"""Transforms that wrap other transforms, gradxform's or optax's."""
