"""Gradients of embedding tables, at a cost set by the batch and not by the table."""

from gradxform.sparse.gradient import value_and_sparse_grad

__all__ = ["value_and_sparse_grad"]
