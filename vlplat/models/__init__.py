"""What a model is. The two names exported here are the public interface for family plugins."""

from vlplat.models.catalogue import CatalogueEntry
from vlplat.models.family import Family

__all__ = ["CatalogueEntry", "Family"]
