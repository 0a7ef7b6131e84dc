"""Which leaves are matrices, and which of their axes are inputs, outputs and layers."""
