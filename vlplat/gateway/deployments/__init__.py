"""Applying a file of deployments, and exporting one."""
