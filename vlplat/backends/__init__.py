"""How a model runs. Only a replica imports this package."""
