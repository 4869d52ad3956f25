"""Holding a key to its limits."""
