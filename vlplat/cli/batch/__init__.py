"""`vlplat batch`."""
