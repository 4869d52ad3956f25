"""Supervisor, worker and replica: thin actors around plain objects."""
