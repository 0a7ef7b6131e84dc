"""The machinery that lifts rules to pytrees. It imports no rule."""
