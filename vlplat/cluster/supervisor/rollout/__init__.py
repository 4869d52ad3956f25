"""Where replicas go, and how they are replaced while their model answers."""
