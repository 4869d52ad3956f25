"""The YAML file that `vlplat apply` reads and `vlplat export` writes. It is a stored format."""
