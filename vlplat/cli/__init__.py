"""The `vlplat` command."""
