"""Arithmetic on arrays. Nothing here knows of pytrees, rules or stages."""
