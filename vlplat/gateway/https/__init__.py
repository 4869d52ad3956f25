"""A gateway's TLS."""
