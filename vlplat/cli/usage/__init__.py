"""`vlplat usage`."""
