"""`vlplat apply` and `export`."""
