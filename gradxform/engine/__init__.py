"""Running rules and stages."""
