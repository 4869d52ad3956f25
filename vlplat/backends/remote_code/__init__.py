"""A checkpoint's own Python, in an environment of its own."""
